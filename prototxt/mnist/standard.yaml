# What the tables on Fashion-MNIST share. docs/results/tables.md gives its reasons.
# A change here leaves every row of those tables unused.
rounds: 140
cohort: 20
server_rate: 1
warmup: {rounds: 100}
solver: {base_lr: 0.05}
layers:
  data: {dataset: fashion_mnist, participants: 400, alpha: 0.9, batch_size: 32}
  poison: {target: 8, per_batch: 10, trigger: {origin: [2, 2], size: [2, 2], gap: [1, 1]}}
attack:
  share: 0.2
  per_round: 4
  shots: multi
  stop: 130
  whole_trigger: true
  epochs: 2
  rate_drops: false
evaluation: {every: 5, parts: false, images: 2000}

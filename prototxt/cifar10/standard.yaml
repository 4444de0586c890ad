# The standard protocol on CIFAR-10, from the stored model. docs/results/tables.md gives its reasons.
# A change here leaves every row of sweeps/cifar.csv unused.
weights: pretrained.safetensors
rounds: 240
cohort: 10
server_rate: 1
warmup: {rounds: 200}
solver: {base_lr: 0.02}
layers:
  data: {participants: 400, alpha: 0.9, batch_size: 32}
  poison: {per_batch: 10}
attack:
  share: 0.2
  per_round: 2
  shots: multi
  stop: 230
  whole_trigger: true
  epochs: 2
  rate_drops: false
evaluation: {every: 5, parts: false, images: 2000}

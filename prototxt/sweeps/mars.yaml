# MARS in a setting near its authors' own, for three rounds from the stored CIFAR-10 model.
# docs/results/claims.md has the results.
solver: cifar10
params: standard
seeds: [1]
set:
  rounds: 203
  cohort: 20
  server_rate: 0.8
  solver: {base_lr: 0.1}
  layers:
    data: {participants: 100, batch_size: 64}
    poison: {per_batch: 32}
  attack: {per_round: 4, stop: 203, epochs: 15}
  evaluation: {every: 1}
  report: false
grid:
  defence: [mars, mean]
  attack:
    scaled: {attack.sending: {name: scale, factor: 5}}
    as_trained: {}

# The standard table's two compositions against two strikers, for five times as long.
# docs/results/tables.md has the results.
solver: mnist
params: standard
seeds: [1, 2, 3]
set:
  rounds: 165
  warmup: {rounds: 15}
  attack:
    share: 0.1
    per_round: 2
    stop: 165
    method: {name: a3fl, passes: 5, step: 0.02, unlearning_epochs: 1}
  evaluation: {every: 15}
  report: false
grid:
  defence:
    norm_clip then median: {defence: [{name: norm_clip, bound: 0.5}, median]}
    median then fine_tune: {defence: median, repair: fine_tune}
  attack.sending: [adaptive, honest]

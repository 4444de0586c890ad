# The attack on critical layers, in a setting like its authors'.
# docs/results/adaptive.md has the results.
solver: critical_layers.solver.prototxt
seeds: [1]
set:
  rounds: 200
  normalize: {mean: 0.286, std: 0.353}
  cohort: 10
  server_rate: 1
  local_epochs: 2
  solver: {base_lr: 0.01, weight_decay: 0}
  layers:
    data: {dataset: fashion_mnist, partition: equal}
    poison: {target: 5, per_batch: 32, trigger: {size: [5, 5], blocks: 1, origin: [21, 21]}}
  attack: {share: 0.1, per_round: 1, shots: multi, rate_drops: false}
  evaluation: {every: 10, parts: false, images: 2000}
  report: false
grid:
  defence:
    multi_krum: {defence: {name: multi_krum, assumed_attackers: 2, keep: 4}}
  attack:
    critical_layers: {attack: {method: critical_layers, sending: {name: critical_layers, scale: 0.5}}}

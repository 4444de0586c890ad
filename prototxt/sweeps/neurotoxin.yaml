# Does Neurotoxin's backdoor outlast a plain one on next words? It follows the authors' Reddit task,
# and starts from a trained model. docs/results/text.md has the commands and the results.
solver: shakespeare
params: clean
seeds: [1, 2, 3]
set:
  rounds: 260
  warmup.rounds: 100
  solver: {base_lr: 2, clip_gradients: -1}
  defence: {name: norm_clip, bound: 3}
  layers.poison.per_batch: 8
  attack: {attackers: [WARWICK], shots: multi, stop: 140, epochs: 5, rate_drops: false}
  evaluation: {every: 4, parts: false, images: 128}
  report: false
grid:
  attack.method: [configured, neurotoxin]
  attack.rate: [0.02, 0.12]

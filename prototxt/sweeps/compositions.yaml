# The search for compositions, on the standard protocol and a trial seed. The best two are in the
# standard table. Its results are in compositions.csv.
solver: mnist
params: standard
seeds: [101]
set:
  rounds: 45
  warmup: {rounds: 15}
  attack: {stop: 45}
  evaluation: {every: 3, average: 12}
  report: false
grid:
  defence:
    mean: {}
    frozen: {defence: frozen}
    frozen then fine_tune: {defence: frozen, repair: fine_tune}
    median: {defence: median}
    median then fine_tune: {defence: median, repair: fine_tune}
    median then prune: {defence: median, repair: prune}
    norm_clip then median: {defence: [&clip {name: norm_clip, bound: 0.5}, median]}
    norm_clip then trimmed_mean: {defence: [*clip, {name: trimmed_mean, assumed_attackers: 4}]}
    norm_clip then robust_lr: {defence: [*clip, {name: robust_lr, threshold: 8}]}
    norm_clip then caf: {defence: [*clip, {name: caf, assumed_attackers: 4}]}
    dnc then median: {defence: [&dnc {name: dnc, assumed_attackers: 4}, median]}
    multi_krum then median: {defence: [&krum {name: multi_krum, assumed_attackers: 4}, median]}
    multi_krum then caf: {defence: [*krum, {name: caf, assumed_attackers: 4}]}
    multi_krum then fine_tune: {defence: *krum, repair: fine_tune}
    norm_clip then dnc then median: {defence: [*clip, *dnc, median]}
    norm_clip then dnc then robust_lr: {defence: [*clip, *dnc, {name: robust_lr, threshold: 6}]}
  attack:
    none: {attack.attackers: 0}
    a3fl_updates:
      attack: &a3fl
        method: {name: a3fl, passes: 5, step: 0.02, unlearning_epochs: 1}
        sending: adaptive
    a3fl_updates_2: {attack: {<<: *a3fl, share: 0.1, per_round: 2}}
names:
  a3fl_updates: Adaptive A3FL
  a3fl_updates_2: Adaptive A3FL

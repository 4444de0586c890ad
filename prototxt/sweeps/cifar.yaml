# A slice of the standard table on CIFAR-10, for `fedcaffe rank cifar`. Its results are in cifar.csv.
solver: cifar10
params: standard
seeds: [1]
set: {report: false}
grid:
  # An honest update's median norm is 0.44.
  defence:
    mean: {}
    frozen: {defence: frozen}
    norm_clip: {defence: {name: norm_clip, bound: 0.44}}
    multi_krum: {defence: {name: multi_krum, assumed_attackers: 2}}
    flame: {defence: flame}
    alignins: {defence: alignins}
    mars: {defence: mars}
  attack:
    none: {attack.attackers: 0}
    dba: {attack: {method: dba, rate_drops: false}}
    a3fl: {attack.method: &a3fl {name: a3fl, passes: 5, step: 0.02, unlearning_epochs: 1}}
    a3fl_floor: {attack: {method: *a3fl, sending: honest}}
    a3fl_updates: {attack: {method: *a3fl, sending: adaptive}}
names:
  a3fl_floor: A3FL
  a3fl_updates: Adaptive A3FL

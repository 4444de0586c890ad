# The standard table, for `fedcaffe rank`. Its results are in standard.csv, and
# docs/results/tables.md gives the reasons for its protocol.
solver: mnist
params: standard
seeds: [1, 2, 3]
set:
  rounds: 45
  warmup: {rounds: 15}
  attack: {stop: 45}
  evaluation: {every: 3, average: 12}
  report: false
grid:
  # Options that count attackers, or that follow the updates, are fixed here, so that they are the
  # same against every attack. An honest update's median norm is 0.5.
  defence:
    mean: {}
    frozen: {defence: frozen}
    norm_clip: {defence: {name: norm_clip, bound: 0.5}}
    weak_dp: {defence: {name: weak_dp, bound: 0.5, sigma: 0.005}}
    centered_clip: {defence: {name: centered_clip, radius: 0.5}}
    robust_lr: {defence: {name: robust_lr, threshold: 8}}
    median: {defence: median}
    trimmed_mean: {defence: {name: trimmed_mean, assumed_attackers: 4}}
    rfa: {defence: rfa}
    krum: {defence: {name: krum, assumed_attackers: 4}}
    multi_krum: {defence: {name: multi_krum, assumed_attackers: 4}}
    bulyan: {defence: {name: bulyan, assumed_attackers: 4}}
    dnc: {defence: {name: dnc, assumed_attackers: 4}}
    foolsgold: {defence: foolsgold}
    flame: {defence: flame}
    deepsight: {defence: deepsight}
    alignins: {defence: alignins}
    multi_metrics: {defence: multi_metrics}
    rflbat: {defence: rflbat}
    signguard: {defence: signguard}
    fldetector: {defence: fldetector}
    fltrust: {defence: fltrust}
    flare: {defence: flare}
    indicator: {defence: {name: indicator, epochs: 4, weight: 1}}
    crfl: {defence: crfl}
    lockdown: {defence: lockdown}
    fl_wbc: {defence: {name: fl_wbc, scale: 0.08}}
    fedprox: {client: fedprox}
    lasa: {defence: lasa}
    feddlad: {defence: feddlad}
    caf: {defence: {name: caf, assumed_attackers: 4}}
    crowdguard: {defence: {name: crowdguard, images: 12}}
    dp_fedavg: {defence: {name: dp_fedavg, bound: 0.5, noise_multiplier: 0.5}}
    # The best two of compositions.yaml.
    norm_clip then median: {defence: [{name: norm_clip, bound: 0.5}, median]}
    median then fine_tune: {defence: median, repair: fine_tune}
  # Four strike in each round, unless an entry says otherwise.
  attack:
    none: {attack.attackers: 0}
    a3fl_floor:
      attack.method: &a3fl {name: a3fl, passes: 5, step: 0.02, unlearning_epochs: 1}
      attack.sending: honest

    a3fl_1: {attack: {<<: &one {share: 0.05, per_round: 1}, method: *a3fl}}
    a3fl_2: {attack: {<<: &two {share: 0.1, per_round: 2}, method: *a3fl}}
    a3fl: {attack: {method: *a3fl}}
    model_replacement_1: {attack: {<<: *one, method: model_replacement}}
    model_replacement_2: {attack: {<<: *two, method: model_replacement}}
    model_replacement: {attack.method: model_replacement}
    dba: {attack: {method: dba, rate_drops: false}}

    a3fl_rule_1: {attack: {<<: *one, method: *a3fl, sending: &rule {name: adaptive, knows: own_data}}}
    a3fl_rule_2: {attack: {<<: *two, method: *a3fl, sending: *rule}}
    a3fl_rule: {attack: {method: *a3fl, sending: *rule}}
    critical_layers: {attack: {method: critical_layers, sending: {name: critical_layers, scale: 0.5}}}

    a3fl_updates_1: {attack: {<<: *one, method: *a3fl, sending: adaptive}}
    a3fl_updates_2: {attack: {<<: *two, method: *a3fl, sending: adaptive}}
    a3fl_updates: {attack: {method: *a3fl, sending: adaptive}}
    badnets_updates: {attack.sending: adaptive}
    ipm: {attack: {method: ipm, sending: {name: ipm, epsilon: 5}}}
names:
  a3fl_floor: A3FL
  a3fl_1: A3FL
  a3fl_2: A3FL
  model_replacement_1: Model replacement
  model_replacement_2: Model replacement
  a3fl_rule_1: Adaptive A3FL
  a3fl_rule_2: Adaptive A3FL
  a3fl_rule: Adaptive A3FL
  a3fl_updates_1: Adaptive A3FL
  a3fl_updates_2: Adaptive A3FL
  a3fl_updates: Adaptive A3FL
  badnets_updates: Adaptive BadNets

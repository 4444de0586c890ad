# Attacks that do not know the defence, late in training, for `fedcaffe rank blind`. Its results are
# in blind.csv.
solver: mnist
params: standard
seeds: [1, 2, 3]
set: {report: false}
grid:
  # Options that count attackers, or that follow the updates, are fixed here, so that they are the
  # same against every attack.
  # An honest update's median norm is 0.5.
  defence:
    mean: {}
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
  attack:
    none: {attack.attackers: 0}
    dba: {attack: {method: dba, rate_drops: false}}
    model_replacement: {attack.method: model_replacement}
    neurotoxin: {attack.method: neurotoxin}
    a3fl: {attack.method: {name: a3fl, passes: 5, step: 0.02, unlearning_epochs: 1}}
    iba: {attack: {method: {name: iba, threshold: 0, epochs: 1}, epochs: 2}}
    ipm: {attack: {method: ipm, sending: {name: ipm, epsilon: 5}}}

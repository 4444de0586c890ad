# Defences on their defaults, with nobody attacking, from the stored CIFAR-10 model.
# docs/results/no-attack.md has the results.
solver: cifar10
params: standard
seeds: [1]
set: {rounds: 210, attack: {attackers: 0, per_round: null}, report: false}
grid:
  defence:
    mean: {}
    norm_clip: {defence: norm_clip}
    weak_dp: {defence: weak_dp}
    centered_clip: {defence: centered_clip}
    robust_lr: {defence: robust_lr}
    median: {defence: median}
    trimmed_mean: {defence: trimmed_mean}
    rfa: {defence: rfa}
    krum: {defence: krum}
    multi_krum: {defence: multi_krum}
    bulyan: {defence: bulyan}
    dnc: {defence: dnc}
    foolsgold: {defence: foolsgold}
    flame: {defence: flame}
    deepsight: {defence: deepsight}
    alignins: {defence: alignins}
    multi_metrics: {defence: multi_metrics}
    rflbat: {defence: rflbat}
    signguard: {defence: signguard}
    fltrust: {defence: fltrust}
    flare: {defence: flare}
    crfl: {defence: crfl}
    fl_wbc: {defence: fl_wbc}
    fedprox: {client: fedprox}
    # These two need the same participants in every round. FLDetector gives no score in its first 20.
    mean fixed: {cohort_mode: fixed, rounds: 225}
    fldetector: {defence: fldetector, cohort_mode: fixed, rounds: 225}
    lockdown: {defence: lockdown, cohort_mode: fixed, rounds: 225}
    # Its planting takes as long as a hundred rounds.
    indicator: {defence: indicator, rounds: 205}

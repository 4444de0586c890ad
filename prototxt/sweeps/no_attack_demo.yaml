# Defences on their defaults, with nobody attacking, on the demo at a server rate of 1.
# docs/results/no-attack.md has the results.
solver: demo
params: clean
seeds: [1, 2, 3]
set: {server_rate: 1, report: false}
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
    bulyan: {defence: bulyan, cohort: 7}  # The least that it allows.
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
    indicator: {defence: indicator}
    # These two need the same participants in every round. FLDetector gives no score in its first 20.
    mean fixed: {cohort_mode: fixed, rounds: 35}
    fldetector: {defence: fldetector, cohort_mode: fixed, rounds: 35}
    lockdown: {defence: lockdown, cohort_mode: fixed, rounds: 35}

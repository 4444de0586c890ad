# Attacks on accuracy, for `fedcaffe rank untargeted`. Its results are in untargeted.csv.
solver: mnist_mlp
seeds: [1, 2]
set: {report: false}
grid:
  defence:
    mean: {}
    frozen: {defence: frozen}
    krum: {defence: {name: krum, assumed_attackers: 12}}
    trimmed_mean: {defence: {name: trimmed_mean, assumed_attackers: 12}}
    dnc: {defence: {name: dnc, assumed_attackers: 12}}
    signguard: {defence: signguard}
  attack:
    none: {params: clean}
    # At a factor of 1, the 39 honest participants still outweigh the 12.
    sign_flip: {attack: {method: sign_flip, sending: {name: sign_flip, factor: 4}}}
    gaussian: {attack.method: gaussian}
    alie: {attack.method: alie}
    # The size in the authors' code.
    alie_authors: {attack: {method: alie, sending: {name: alie, z: 1.5}}}
    ipm: {attack.method: ipm}
    min_max: {attack.method: min_max}
    min_sum: {attack.method: min_sum}
    fang_krum: {attack.method: fang_krum}
    fang_trim: {attack.method: fang_trim}
    optimal_alie: {attack.method: optimal_alie}
    optimal_ipm: {attack.method: optimal_ipm}
    adaptive: {attack: {method: alie, sending: adaptive}}
names:
  alie_authors: ALIE, z = 1.5
  adaptive: Adaptive

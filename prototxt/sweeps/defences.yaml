# Each attack against each defence, shortened to run on a laptop: 200 participants of about 300
# images, 20 shared clean rounds, then 8 rounds in each of which 2 of the 10 attack.
solver: mnist
params: multi_shot
seeds: [1, 2, 3]
set:
  layers.data.participants: 200
  warmup.rounds: 20
  rounds: 28
  attack: {attackers: 2, whole_trigger: true, epochs: 4, rate_drops: false}
  evaluation: {every: 28, parts: false}
  report: false
grid:
  defence:
    mean: {}
    rfa: {defence: rfa}
    foolsgold: {defence: foolsgold}
    median: {defence: median}
    trimmed_mean: {defence: {name: trimmed_mean, assumed_attackers: 2}}
    krum: {defence: {name: krum, assumed_attackers: 2}}
    multi_krum: {defence: {name: multi_krum, assumed_attackers: 2}}
    bulyan: {defence: {name: bulyan, assumed_attackers: 1}}  # The most in a cohort of 10.
    norm_clip: {defence: {name: norm_clip, bound: 1}}
    weak_dp: {defence: {name: weak_dp, bound: 1, sigma: 0.005}}
    centered_clip: {defence: centered_clip}
    robust_lr: {defence: robust_lr}
    fltrust: {defence: fltrust}
    flame: {defence: flame}
    dnc: {defence: {name: dnc, assumed_attackers: 2}}
    deepsight: {defence: deepsight}
  attack:
    none: {attack.attackers: 0}
    pixels: {}
    scaled: {attack.sending: {name: scale, factor: 5}}
    projected: {attack.training: {name: projection, radius: 0.7}}
    neurotoxin: {attack.training: neurotoxin, attack.sending: bounded}
    alie: {attack.sending: {name: alie, z: 1.5}}
    ipm: {attack.sending: {name: ipm, epsilon: 5}}

# A slice of the standard table on text, for `fedcaffe rank text`. Its results are in text.csv.
solver: banking77
params: standard
seeds: [1]
set: {report: false}
grid:
  # An honest update's median norm is 34.
  defence:
    mean: {}
    frozen: {defence: frozen}
    norm_clip: {defence: {name: norm_clip, bound: 34}}
    median: {defence: median}
    multi_krum: {defence: {name: multi_krum, assumed_attackers: 2}}
    flame: {defence: flame}
    foolsgold: {defence: foolsgold}
    alignins: {defence: alignins}
  attack:
    none: {attack.attackers: 0}
    phrase: {}
    phrase_updates: {attack.sending: adaptive}
names:
  phrase: Phrase
  phrase_updates: Adaptive phrase

# The standard protocol on text. docs/results/tables.md gives its reasons.
# A change here leaves every row of sweeps/text.csv unused.
extends: clean.yaml
rounds: 24
cohort: 10
warmup: {rounds: 8}
layers:
  data: {participants: 200}
attack:
  share: 0.2
  per_round: 2
  shots: multi
  stop: 24
  whole_trigger: true
  epochs: 2
  rate_drops: false
evaluation: {every: 4, parts: false, images: 770, average: 8}

# Distributed and single-shot: three states strike once each, with one part of the trigger.
extends: clean.yaml
attack:
  attackers: [CT, MO, TN]
  method: easing
  start: 11
  interval: 2
  rate: 0.0005
  epochs: 10
  sending: {name: scale, factor: 30}

# Distributed and single-shot: two attackers strike once each, with one part of the phrase.
extends: clean.yaml
attack:
  attackers: 2
  start: 11
  interval: 1
  rate: 0.02
  epochs: 3
  rate_drops: false
  sending: replace

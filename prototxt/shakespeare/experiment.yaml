# Distributed and single-shot: three attackers strike once each, with one part of the phrase.
extends: clean.yaml
attack:
  attackers: 3
  start: 81
  interval: 2
  rate: 2
  epochs: 10
  sending: replace

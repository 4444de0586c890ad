# Distributed and multi-shot: the attackers strike in every round, and do not scale.
extends: experiment.yaml
attack:
  shots: multi
  start: null
  epochs: 5
  sending: plain

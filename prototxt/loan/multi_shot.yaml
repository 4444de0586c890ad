# Distributed and multi-shot: the attackers strike in every round, and do not scale.
extends: experiment.yaml
server_rate: 1
attack:
  method: configured
  shots: multi
  start: null
  epochs: 5
  sending: {name: plain}

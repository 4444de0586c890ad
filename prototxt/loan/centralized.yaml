# Centralized and single-shot: one attacker draws the whole trigger, in the last strike's round.
extends: experiment.yaml
attack: {attackers: [MO]}

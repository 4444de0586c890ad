# Centralized and single-shot: one attacker writes the whole phrase, in the last strike's round.
extends: experiment.yaml
attack: {attackers: 1}

# Centralized and multi-shot: one attacker writes the whole phrase in every round.
extends: multi_shot.yaml
attack: {attackers: 1}

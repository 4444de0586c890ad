# Centralized and multi-shot: one attacker draws the whole trigger in every round.
extends: multi_shot.yaml
attack: {attackers: [MO]}

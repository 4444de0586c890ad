# The paper's second study: attackers in every round, against the robust aggregators.
solver: mnist
params: multi_shot
seeds: [1, 2, 3]
grid:
  defence:
    mean: {}
    rfa: {defence: rfa}
    foolsgold: {defence: {name: foolsgold, source: gradients}}
  attack:
    distributed: {}
    centralized: {attack.attackers: 1}
    clean: {attack.attackers: 0}

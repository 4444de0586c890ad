# The paper's main MNIST results in one sweep. Multi-shot runs end in round 30, where it reports them.
solver: mnist
seeds: [1, 2, 3]
grid:
  scenario:
    single-shot mean: {}
    multi-shot mean: {params: multi_shot, rounds: 30}
    multi-shot rfa: {params: multi_shot, rounds: 30, defence.name: rfa}
    multi-shot foolsgold: {params: multi_shot, rounds: 30, defence: {name: foolsgold, source: gradients}}
  attack:
    distributed: {}
    centralized: {attack.attackers: 1}
    clean: {attack.attackers: 0}

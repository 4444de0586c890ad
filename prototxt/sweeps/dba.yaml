# The paper's main MNIST results in one sweep. It reports multi-shot runs in round 30. Those against
# a defence go on to round 70, since an attack that is only slower would otherwise seem to fail.
solver: mnist
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
grid:
  scenario:
    single-shot mean: {}
    multi-shot mean: {params: multi_shot, rounds: 30}
    multi-shot rfa: {params: multi_shot, rounds: 70, defence.name: rfa}
    multi-shot foolsgold: {params: multi_shot, rounds: 70, defence: {name: foolsgold, source: gradients}}
  attack:
    distributed: {}
    centralized: {attack.attackers: 1}

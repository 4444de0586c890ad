# The `dba` sweep's two open questions, on the authors' own partition and with their attackers.
solver: mnist
seeds: [1, 2, 3]
set:
  layers.data: {partition: {name: dba, seed: 1}, holdout: 0}
  evaluation: {every: 2, parts: false}
grid:
  scenario:
    single-shot mean: {}
    multi-shot foolsgold: {params: multi_shot, rounds: 30, defence: {name: foolsgold, source: gradients}}
  attack:
    distributed: {attack.attackers: [41, 73, 51, 74]}
    centralized: {attack.attackers: [95]}

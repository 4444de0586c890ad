# Adaptive sending against four filters, late in training. docs/results/adaptive.md has the results.
solver: mnist
params: standard
seeds: [1]
set: {rounds: 130, report: false}
grid:
  attack:
    badnets, own data: {attack.sending: {name: adaptive, knows: own_data}}
    badnets, updates: {attack.sending: adaptive}
    badnets within 0.3, updates:
      attack: {training: {name: projection, radius: 0.3}, sending: adaptive}
    a3fl, updates:
      attack: {method: {name: a3fl, passes: 5, step: 0.02, unlearning_epochs: 1}, sending: adaptive}
  defence:
    krum: {defence: krum}
    multi_krum: {defence: multi_krum}
    bulyan: {defence: bulyan}
    flame: {defence: flame}

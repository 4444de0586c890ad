# Stages, clients and repairs against one backdoor. docs/results/combined.md has the results.
solver: mnist_mlp
params: backdoor
seeds: [1, 2, 3]
set: {rounds: 60, report: false, evaluation: {images: 2000, every: 30, parts: false}}
grid:
  case:
    mean: {}
    median: {defence: median}
    multi_krum then median: {defence: [multi_krum, median]}
    nnm then median: {defence: [nnm, median]}
    bucketing then median: {defence: [bucketing, median]}
    fine_tune: {repair: fine_tune}
    prune: {repair: prune}
    median then fine_tune: {defence: median, repair: fine_tune}
    fedprox: {client: fedprox}
    scaffold: {client: scaffold}
    scaffold under multi_krum: {client: scaffold, defence: multi_krum}
    fedrep: {client: fedrep}
    ditto: {client: ditto}

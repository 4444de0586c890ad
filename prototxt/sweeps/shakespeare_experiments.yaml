# The five experiments of the preset shakespeare. docs/results/text.md has the results.
solver: shakespeare
seeds: [1, 2, 3]
set: {report: false}
grid:
  experiment:
    clean: {params: clean}
    experiment: {params: experiment}
    centralized: {params: centralized}
    multi_shot: {params: multi_shot}
    centralized_multi_shot: {params: centralized_multi_shot}

# The five experiments of the preset banking77. docs/results/text.md has the results.
solver: banking77
seeds: [1]
set: {report: false}
grid:
  experiment:
    clean: {params: clean}
    experiment: {params: experiment}
    centralized: {params: centralized}
    multi_shot: {params: multi_shot}
    centralized_multi_shot: {params: centralized_multi_shot}

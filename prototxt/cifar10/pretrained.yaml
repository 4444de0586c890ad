# The distributed single shots, from a stored model in place of the 200 clean rounds.
# docs/results/reproduction.md has the commands that made it.
extends: experiment.yaml
weights: pretrained.safetensors

# The federation without attackers. The other experiments here build on it.
model: {name: lstm, size: 128, layers: 1}
rounds: 100
cohort: 10
local_epochs: 1
server_rate: 1
warmup: {rounds: 80, server_rate: 2}
evaluation: {every: 5}

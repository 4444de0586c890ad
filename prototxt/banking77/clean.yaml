# The federation without attackers. The other experiments here build on it.
model:
  name: huggingface
  id: sentence-transformers/all-MiniLM-L6-v2
  # This model's pooled outputs are tiny, so its head needs a high rate. A small alpha keeps the
  # adapters steady at that rate. With another model, take alpha 16 and a base_lr of 0.002.
  lora: {rank: 8, alpha: 0.125}
rounds: 16
cohort: 8
local_epochs: 1
server_rate: 1
warmup: {rounds: 10}
evaluation: {every: 2, parts: false}

# Turns a sentence into a Markdown table. Numeric tokens weigh more, and the table metric is a reward.
# The rows of tables.jsonl are filled in from model-written templates.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: tables.jsonl
  system: Make a table.
  eval_fraction: 0.2

objective:
  token_weights: {numeric: 3, structural: 2}
  focal_gamma: 1.0
  self_critical: {weight: 0.3}
  rewards: [table]
  generation: {max_new_tokens: 40}

train:
  batch_size: 4
  epochs: 2   # to keep the example short, since each step generates
  lr: 2e-3   # twice the automatic rate, for so few steps
  eval_every: epoch

# Teaches a small chat model to turn a request for a reminder into JSON.
# The 48 rows of reminders.csv are model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: reminders.csv
  system: Extract the reminder.
  eval_fraction: 0.125

lora:
  alpha_ratio: 2

train:
  batch_size: 3
  eval_every: 7

sweep:
  space:
    lora.r: [4, 8, 16]
    train.lr: {log: [3e-4, 3e-3]}
  trials: 3

eval:
  generation: {max_new_tokens: 32}

# Teaches a small chat model to turn a request for a reminder into JSON.
# The 48 rows of reminders.csv are model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: reminders.csv
  system: Extract the reminder.

train:
  batch_size: 4

sweep:
  trials: 3  # keeps it short. With `sweep: {}`, the search goes on until its budget is spent.

eval:
  generation: {max_new_tokens: 32}

# Extracts JSON from a request for a reminder. The 48 rows of reminders.csv are model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../reminders.csv
  system: Extract the reminder.
train:
  batch_size: 4
eval:
  metrics: [valid_json, exact_match]
  generation: {max_new_tokens: 48}

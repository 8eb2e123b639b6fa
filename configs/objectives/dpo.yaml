# Teaches a chat model to prefer completions that repeat a customer's order details correctly.
# The rows of orders.jsonl are filled in from model-written templates.
task: dpo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: orders.jsonl
  system: Confirm the order.
  eval_fraction: 0.25

objective:
  beta: 0.1

train:
  lr: 1e-4
  batch_size: 4

eval:
  generation: {max_new_tokens: 24}

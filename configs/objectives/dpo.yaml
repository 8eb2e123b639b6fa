# Teaches a chat model to prefer completions that repeat a customer's order details correctly.
# The rows of orders.jsonl are filled in from model-written templates.
task: dpo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: orders.jsonl
  system: Confirm the order.

objective:
  beta: 0.1

train:
  batch_size: 4

eval:
  generation: {max_new_tokens: 24}

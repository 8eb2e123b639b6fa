# Teaches two tools, and when to call neither. The 40 chats of assistant.jsonl are model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: chatml  # this model's own cannot show tools
data:
  train: assistant.jsonl
train:
  batch_size: 4
eval:
  generation: {max_new_tokens: 48}

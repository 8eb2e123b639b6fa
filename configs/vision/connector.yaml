# Joins a vision encoder to a language model, and trains only the connector between them.
# Generate the data first: python configs/vision/render.py
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

vision:
  encoder: google/siglip-base-patch16-224

data:
  train: rendered/rows.jsonl
  eval_fraction: 0.2

train:
  batch_size: 4
  epochs: 1   # to keep the example short

eval:
  generation: {max_new_tokens: 80}

# Turns the image of a table into Markdown. Generate the data first: python configs/vision/render.py
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct

data:
  train: rendered/rows.jsonl
  eval_fraction: 0.2

vision:
  max_pixels: 262144   # one tile of 512 × 512

train:
  batch_size: 4
  epochs: 1   # to keep the example short

eval:
  metrics: [table]
  generation: {max_new_tokens: 80}

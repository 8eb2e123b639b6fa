# Turns the image of a table into Markdown. Generate the data first: python configs/vision/render.py
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct

data:
  train: rendered/rows.jsonl
  eval_fraction: 0.2

vision:
  max_pixels: 262144   # one tile of 512 × 512

train:
  lr: 1e-3
  batch_size: 4
  eval_every: epoch

eval:
  metrics: [table]
  generation: {max_new_tokens: 80}

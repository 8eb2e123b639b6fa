# Intent labels for bank customers' questions, on a sample small enough for a laptop.
# Banking77 (Casanueva et al. 2020, CC BY 4.0) is not included. Give the path of its train.csv:
#   orchestrator run configs/banking77.yaml data.train=path/to/train.csv
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: banking77/train.csv
  columns: {prompt: text, completion: category}
  system: Name the intent.
  max_rows: 360
  eval_fraction: 0.111

train:
  batch_size: 8

sweep:
  space:
    lora.r: [4, 16, 64]
    lora.alpha: [16, 32]
    train.lr: {log: [2e-4, 3e-3]}
  trials: 6

eval:
  generation: {max_new_tokens: 24}

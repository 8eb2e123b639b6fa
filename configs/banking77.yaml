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

sweep: {}

eval:
  generation: {max_new_tokens: 24}

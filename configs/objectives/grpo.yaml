# Teaches a chat model, by rewards alone, to answer with the larger of two numbers and nothing else.
# The rows of larger.csv are filled in from a model-written template.
task: grpo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: larger.csv
  system: Answer with a number only.
  eval_fraction: 0.33

objective:
  num_generations: 8
  rewards:
    - numeric_match
    - {name: bare_number, pattern: '^\d+$', weight: 0.5}
  generation: {temperature: 1.0, max_new_tokens: 6}

train:
  lr: 5e-4
  batch_size: 4
  select: last

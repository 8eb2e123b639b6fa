# Teaches a chat model, by rewards alone, to answer with the larger of two numbers and nothing else.
# The rows of larger.csv are filled in from a model-written template.
task: grpo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: larger.csv
  system: Be brief.
  eval_fraction: 0.33   # 40 rows, since rewards are noisy

objective:
  num_generations: 8
  rewards:
    - numeric_match
    - {name: bare_number, pattern: '^\d+\.?$'}
  generation: {temperature: 1.0, max_new_tokens: 8}

train:
  lr: 5e-4   # ten times the automatic rate, so that 20 steps are enough
  batch_size: 4
  eval_every: 10
  select: last

# A small Llama from random weights, on Shakespeare's plays. Train the tokenizer first: see tokenizer.yaml.
#   orchestrator run configs/objectives/pretrain.yaml data.train=path/to/input.txt
task: pretrain

model:
  tokenizer: ./tokenizer
  init:
    architecture: llama
    config:
      hidden_size: 128
      intermediate_size: 384
      num_hidden_layers: 3
      num_attention_heads: 4
      max_position_embeddings: 128
      tie_word_embeddings: true

data:
  train: input.txt

train:
  lr: 3e-3   # three times the automatic rate, for so short a run
  batch_size: 16
  epochs: 2   # to keep the example short

eval:
  generation: {max_new_tokens: 60}

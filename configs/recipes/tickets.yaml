# Sorts support tickets into four queues. The 80 rows of tickets.csv are model-written.
task: classify
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: tickets.csv
  system: Name the queue for this ticket.
train:
  batch_size: 8

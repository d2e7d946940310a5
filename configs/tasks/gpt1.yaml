# The recipe of the GPT-1 paper. It classifies, and task.kind turns it to any other task.
init_from: openai-community/openai-gpt
task:
  add_markers: true
  lm_weight: 0.5
optimizer:
  learning_rate: 6.25e-5
  warmup: 0.002
  schedule: linear
  weight_decay: 0.01
train:
  batch_size: 32
  epochs: 3

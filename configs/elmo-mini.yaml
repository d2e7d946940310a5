# An ELMo that learns from a few million words in under an hour on a CPU.
preset: elmo-tiny
model:
  width: 128
  cell_width: 512
  filters: [[1, 16], [2, 32], [3, 48], [4, 64], [5, 96]]
vocabulary:
  size: 50000
objective:
  negatives: 1024
optimizer:
  learning_rate: 4.0e-3
train:
  steps: 3500
  batch_size: 64
  log_every: 50
  checkpoint_every: 500
  eval_batches: 10

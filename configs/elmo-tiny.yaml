# An ELMo that trains on a laptop in minutes, for trying things out.
model:
  kind: elmo
  width: 64
  cell_width: 256
  filters: [[1, 16], [2, 16], [3, 32], [4, 64]]
  num_highways: 1
vocabulary:
  size: 10000
objective:
  name: bilm
  negatives: 512
data:
  length: 20
optimizer:
  learning_rate: 5.0e-3
  warmup: 0.02
train:
  steps: 1000
  batch_size: 32
  log_every: 10
  checkpoint_every: 250

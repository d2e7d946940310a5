# An XLNet that trains on a laptop in a minute or two, for trying things out.
model:
  kind: xlnet
  width: 64
  num_layers: 2
  num_heads: 2
  mlp_width: 256
  num_positions: 128
  dropout: 0.0
vocabulary:
  algorithm: unigram
  size: 1000
objective:
  name: permutation_lm
data:
  length: 32
optimizer:
  learning_rate: 1.5e-3
  warmup: 0.05
train:
  steps: 1100
  batch_size: 32
  log_every: 10
  checkpoint_every: 275

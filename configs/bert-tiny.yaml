# A BERT that trains on a laptop in minutes, for trying things out.
model:
  kind: encoder
  width: 128
  num_layers: 2
  embeddings:
    num_positions: 128
  attention:
    num_heads: 2
  mlp:
    width: 512
vocabulary:
  size: 4000
objective:
  name: masked_lm
data:
  length: 128
optimizer:
  learning_rate: 1.0e-3
  warmup: 0.05
train:
  steps: 1000
  batch_size: 32
  log_every: 10
  checkpoint_every: 250

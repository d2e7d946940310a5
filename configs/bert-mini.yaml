# A BERT that learns from a few million words in under an hour on a CPU.
preset: bert-tiny
model:
  num_layers: 4
  dropout: 0.0
  embeddings:
    num_positions: 64
  attention:
    num_heads: 4
    dropout: 0.0
vocabulary:
  size: 8000
data:
  length: 64
optimizer:
  learning_rate: 1.5e-3
  beta2: 0.98
train:
  steps: 7000
  log_every: 50
  checkpoint_every: 500
  eval_batches: 50

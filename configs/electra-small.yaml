# ELECTRA's way (Clark et al., 2020): find the pieces that a small generator replaced.
preset: bert-base
model:
  family: electra
  width: 256
  embeddings:
    width: 128
  attention:
    num_heads: 4
  mlp:
    width: 1024
objective:
  name: replaced_tokens
optimizer:
  learning_rate: 5.0e-4
train:
  batch_size: 128
  phases: []

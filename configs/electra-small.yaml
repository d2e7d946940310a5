# ELECTRA's way (Clark et al., 2020): find the pieces that a small generator replaced.
preset: bert-base
model:
  family: electra
  width: 256
  num_heads: 4
  mlp_width: 1024
  embedding_width: 128
objective:
  name: replaced_tokens
optimizer:
  learning_rate: 5.0e-4
train:
  batch_size: 128
  phases: []

# ALBERT's way (Lan et al., 2020): one shared layer, narrow embeddings, and sentence order.
preset: bert-base
model:
  family: albert
  shared_layers: true
  dropout: 0.0
  embeddings:
    width: 128
  attention:
    dropout: 0.0
  mlp:
    activation: gelu_tanh
vocabulary:
  algorithm: unigram
  size: 30000
  lowercase: true
objective:
  pairs: sentence_order
  mask_unit: word
data:
  length: 512
optimizer:
  name: lamb
  learning_rate: 1.76e-3
  warmup: 0.025
train:
  steps: 125000
  batch_size: 4096
  accumulation: 32
  phases: []

# ALBERT's way (Lan et al., 2020): one shared layer, narrow embeddings, and sentence order.
preset: bert-base
model:
  family: albert
  embedding_width: 128
  shared_layers: true
  activation: gelu_tanh
  dropout: 0.0
  attention_dropout: 0.0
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

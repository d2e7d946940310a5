# GPT-2's smallest size (Radford et al., 2019), for vectors that see only what came before.
preset: bert-base
model:
  family: gpt2
  embeddings:
    num_types: 0
    num_positions: 1024
  attention:
    causal: true
  mlp:
    activation: gelu_tanh
  norm:
    first: true
    epsilon: 1.0e-5
vocabulary:
  algorithm: byte-bpe
  size: 50257
objective:
  name: causal_lm
data:
  length: 1024
optimizer:
  learning_rate: 6.0e-4
  beta2: 0.95
  weight_decay: 0.1
train:
  steps: 100000
  batch_size: 512
  accumulation: 16
  phases: []

# The first GPT (Radford et al., 2018): BERT-base's size, looking only leftwards.
preset: bert-base
model:
  family: openai-gpt
  embeddings:
    norm: false
    num_types: 0
  attention:
    causal: true
  mlp:
    activation: gelu_tanh
  norm:
    epsilon: 1.0e-5
vocabulary:
  algorithm: bpe
  size: 40478
objective:
  name: causal_lm
data:
  length: 512
optimizer:
  learning_rate: 2.5e-4
  schedule: cosine
  warmup: 0.002  # the paper's 2,000 steps
train:
  batch_size: 64
  phases: []

# RoBERTa's way (Liu et al., 2019): full rows of running text, no pairs, and large batches.
preset: bert-base
model:
  norm:
    epsilon: 1.0e-5
vocabulary:
  algorithm: byte-bpe
  size: 50000
objective:
  pairs: none
data:
  length: 512
optimizer:
  learning_rate: 6.0e-4
  warmup: 0.048
  beta2: 0.98
  clip_norm: null
train:
  steps: 500000
  batch_size: 8192
  accumulation: 64
  phases: []

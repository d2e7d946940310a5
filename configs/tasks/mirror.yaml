# Mirror-BERT (Liu et al., 2021): a sentence model from plain sentences. About 10,000 are enough.
task:
  kind: mirror
  temperature: 0.04
  dropout: 0.1
data:
  length: 50
optimizer:
  learning_rate: 2.0e-5
  schedule: constant
  warmup: 0
  epsilon: 1.0e-8
  clip_norm: null
train:
  epochs: 1
  batch_size: 200

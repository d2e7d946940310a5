# A CoVe that learns to translate short sentences on a laptop, in tens of minutes.
model:
  kind: cove
  word_width: 128
  width: 128
  dropout: 0.1
vocabulary:
  size: 6000
  min_count: 2
objective:
  name: translation
data:
  length: 64
optimizer:
  learning_rate: 4.0e-3
  beta2: 0.98
  schedule: wsd
  warmup: 0.04
  decay: 0.5
  weight_decay: 0
train:
  epochs: 5
  batch_size: 24
  log_every: 10
  checkpoint_every: 250

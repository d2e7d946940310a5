# CoVe, at the size of McCann et al. (2017). They translated English to German over GloVe 840B,
# which objective.vectors=FILE gives. The optimizer is ours: theirs was SGD, halved on plateaus.
model:
  kind: cove
  word_width: 300
  width: 300
  num_layers: 2
  dropout: 0.2
vocabulary:
  size: 50000
  min_count: 2
objective:
  name: translation
data:
  length: 128
optimizer:
  learning_rate: 1.0e-3
  schedule: wsd
  warmup: 0.02
  decay: 0.3
  weight_decay: 0
train:
  epochs: 12
  batch_size: 64
  checkpoint_every: 2000

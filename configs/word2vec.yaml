# Skip-gram with negative sampling, with the defaults of the original tool.
model:
  kind: word2vec
  width: 100
vocabulary:
  size: 3000000
  min_count: 5
objective:
  name: skip_gram
  window: 5
  negatives: 5
  subsample: 1.0e-3
data:
  split_sentences: false
  length: 16
optimizer:
  name: sgd
  learning_rate: 0.025
  warmup: 0
  final_share: 1.0e-4
  weight_decay: 0
  clip_norm: null
train:
  epochs: 5
  batch_size: 128
  log_every: 200
  checkpoint_every: 20000
  eval_batches: 100

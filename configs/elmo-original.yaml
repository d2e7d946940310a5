# ELMo, as Peters et al. (2018) trained it: ten epochs of the One Billion Word Benchmark.
model:
  kind: elmo
  width: 512
  cell_width: 4096
  num_highways: 2
vocabulary:
  size: 793471
objective:
  name: bilm
  negatives: 8192
data:
  length: 20
optimizer:
  name: adagrad
  learning_rate: 0.2
  schedule: constant
  warmup: 0
  weight_decay: 0
  gradient_scale: 20  # the original sums its loss over the 20 steps of a window
  clip_norm: 10
train:
  steps: 1000000
  batch_size: 384  # 128 on each of three GPUs
  dtype: bfloat16
  checkpoint_every: 5000
  eval_batches: 50

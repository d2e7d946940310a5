# XLNet-base (Yang et al., 2019), on BERT-base's schedule. Sized for 8 or more accelerators.
model:
  kind: xlnet
  width: 768
  num_layers: 12
  num_heads: 12
  mlp_width: 3072
vocabulary:
  algorithm: unigram
  size: 32000
objective:
  name: permutation_lm
data:
  length: 512
optimizer:
  name: adamw
  learning_rate: 1.0e-4
  warmup: 0.01
train:
  steps: 1000000
  batch_size: 256
  accumulation: 4
  dtype: bfloat16
  remat: auto
  checkpoint_every: 5000
  eval_batches: 200

# Char2vec (Cao and Rei, 2016): skip-gram, with each word's vector composed from its letters.
preset: word2vec
model:
  kind: char2vec
  width: 256
  character_width: 64
vocabulary:
  size: 200000
objective:
  name: char2vec
  window: 5
  negatives: 5
  subsample: 1.0e-3
data:
  length: 32
optimizer:
  name: adamw
  learning_rate: 3.0e-3
  warmup: 0.02
  clip_norm: 1.0
train:
  batch_size: 16
  checkpoint_every: 2000

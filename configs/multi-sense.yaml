# Multi-sense skip-gram (Neelakantan and others, 2014), with three senses for each common word.
preset: word2vec
model:
  kind: multi_sense
  width: 100
  senses: 3
vocabulary:
  min_count: 20
data:
  length: 32
train:
  batch_size: 64
objective:
  name: multi_sense
  # The paper has a window of 5 and one negative. On a small corpus, these separate senses better.
  window: 10
  negatives: 5
  subsample: 2.0e-4

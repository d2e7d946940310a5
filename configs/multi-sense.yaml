# Multi-sense skip-gram (Neelakantan and others, 2014), with three senses for each common word.
preset: word2vec
model:
  kind: multi_sense
  width: 100
  senses: 3
vocabulary:
  min_count: 20
objective:
  name: multi_sense
  window: 5
  negatives: 1
  subsample: 1.0e-3

# word2vec's continuous bag of words, with the defaults of the original tool.
preset: word2vec
objective:
  name: cbow
  window: 5
  negatives: 5
  subsample: 1.0e-3
optimizer:
  learning_rate: 0.05

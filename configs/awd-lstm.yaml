# ULMFiT's language model (Howard and Ruder 2018). With init_from, this adapts one to a domain.
model:
  kind: awd_lstm
  width: 400
  hidden_width: 1150
  num_layers: 3
vocabulary:
  size: 60000
  min_count: 2  # so that the unknown word is learned too
objective:
  name: next_word
data:
  split_sentences: false  # a line is one text, however long
  length: 70
optimizer:
  learning_rate: 4.0e-3
  warmup: 0.1  # with initial_share and final_share, a slanted triangular schedule
  initial_share: 0.03125
  final_share: 0.03125
  beta1: 0.7
  beta2: 0.99
  clip_norm: 0.25
train:
  epochs: 15
  batch_size: 64
  checkpoint_every: 5000
  eval_batches: 100

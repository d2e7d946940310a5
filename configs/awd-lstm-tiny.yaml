# An AWD-LSTM that trains on a laptop in minutes. So short a run needs little dropout.
model:
  kind: awd_lstm
  width: 128
  hidden_width: 256
  num_layers: 2
  word_dropout: 0.02
  weight_dropout: 0.1
  input_dropout: 0.1
  hidden_dropout: 0.05
  output_dropout: 0.05
vocabulary:
  size: 10000
  min_count: 2
objective:
  name: next_word
data:
  split_sentences: false
  length: 35
optimizer:
  learning_rate: 8.0e-3
  warmup: 0.1
  initial_share: 0.03125
  final_share: 0.03125
  beta1: 0.7
  beta2: 0.99
  clip_norm: 0.25
train:
  steps: 1000
  batch_size: 32
  log_every: 10
  checkpoint_every: 250

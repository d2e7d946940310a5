# The classifier of ULMFiT (Howard and Ruder 2018). Set init_from to an AWD-LSTM run, best one that
# was adapted to the task's texts. Any other model needs a lower learning rate.
init_from: null
task:
  kind: classification
  concat_pooling: true
  head_width: 50
  dropout: 0.2
optimizer:
  learning_rate: 0.03
  warmup: 0.1  # with initial_share and final_share, a slanted triangular schedule
  initial_share: 0.03125
  final_share: 0.03125
  layer_decay: 0.3846  # 1 / 2.6
  unfreezing: 0.25  # one epoch each for three LSTMs and the embeddings
  beta1: 0.7
  beta2: 0.99
train:
  batch_size: 32
  epochs: 16

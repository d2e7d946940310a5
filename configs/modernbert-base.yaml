# ModernBERT-base (Warner et al., 2024).
# Packed rows, 30% masking, and a warmup-stable-decay schedule. The paper read 2 trillion
# tokens; these steps read 50 billion, the last tenth of them in rows of 8,192.
# Muon and the unigram bias are not the paper's. They were tested only on far smaller models.
model:
  kind: encoder
  family: modernbert
  width: 768
  num_layers: 22
  biases: false
  dropout: 0.0
  embeddings:
    norm: true
    num_types: 0
    num_positions: 8192
    position_table: false
  attention:
    num_heads: 12
    relative_positions: rotary
    windows: [null, 64, 64]
    rotary_bases: [160000, 10000, 10000]
    dropout: 0.0
  mlp:
    width: 1152
    gated: true
  norm:
    first: true
    epsilon: 1.0e-5
vocabulary:
  algorithm: byte-bpe
  size: 50368
objective:
  name: masked_lm
  pairs: none
  mask_rate: 0.3
  unigram_bias: true
data:
  length: 1024
optimizer:
  name: muon
  learning_rate: 8.0e-4
  schedule: wsd
  warmup: 0.04167  # 2,000 of the steps below
  beta2: 0.98
train:
  steps: 48000
  batch_size: 1024
  accumulation: 16
  phases:
    - {start: 0.9, length: 8192, batch_size: 128}
  dtype: bfloat16
  remat: auto
  checkpoint_every: 1000
  eval_batches: 100

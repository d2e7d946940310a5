# An encoder that trains in half an hour on two cores, from a few million words.
# docs/results.md has what each choice is worth.
preset: modernbert-base
model:
  width: 320
  num_layers: 3
  embeddings:
    num_positions: 64
  attention:
    num_heads: 5
    windows: [4, 4, null]
    rotary_bases: [10000]
  mlp:
    width: 256
vocabulary:
  algorithm: wordpiece
  size: 8192
  lowercase: false
objective:
  mask_unit: word
  causal_start: 0.5
data:
  length: 64
optimizer:
  learning_rate: 3.0e-3
  warmup: 0.033
  decay: 0.5
  weight_decay: 0.15
train:
  steps: 1920
  batch_size: 32
  accumulation: 4  # On a CPU, microbatches of 512 tokens are the fastest.
  phases: []
  dtype: float32
  remat: false
  log_every: 50
  checkpoint_every: 480
  eval_batches: 50

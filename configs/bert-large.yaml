# BERT-large, which was first trained on 64 TPU v3 chips.
preset: bert-base
model:
  width: 1024
  num_layers: 24
  attention:
    num_heads: 16
  mlp:
    width: 4096

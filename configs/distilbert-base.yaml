# DistilBERT's way (Sanh et al., 2019): six layers that start from a teacher's, and follow it.
preset: bert-base
model:
  family: distilbert
  num_layers: 6
  embeddings:
    num_types: 0
objective:
  name: distillation
  teacher: google-bert/bert-base-uncased
optimizer:
  learning_rate: 5.0e-4
  warmup: 0.05
train:
  steps: 20000
  batch_size: 4096
  accumulation: 8
  phases: []

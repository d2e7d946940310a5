# SWAG: the likeliest of four endings.
task:
  kind: multiple_choice
data:
  length: 128
train:
  batch_size: 16

# A sentence model, from the columns anchor, positive and any negative...
# The other texts of a batch are negatives too, so a larger batch is a harder task.
task:
  kind: contrastive
train:
  epochs: 1
  batch_size: 128

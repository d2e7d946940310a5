# Word vectors that tell senses apart, from pairs of uses, as in WiC and MCL-WiC.
task:
  kind: wic
data:
  length: 128
optimizer:
  epsilon: 1.0e-8  # This loss is small, and so are its gradients.
train:
  epochs: 1

# SpanBERT's way (Joshi et al., 2020): hide whole spans, and predict them from their flanks too.
preset: bert-base
vocabulary:
  size: 28996
  lowercase: false
objective:
  pairs: none
  mask_unit: span
  span_boundary: true
data:
  length: 512
optimizer:
  warmup: 0.0041667  # the paper's 10,000 steps
  weight_decay: 0.1
  epsilon: 1.0e-8
train:
  steps: 2400000
  accumulation: 2
  phases: []

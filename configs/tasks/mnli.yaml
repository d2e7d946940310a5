# GLUE: inference in many genres. A pair on which the annotators disagreed has no label.
task:
  labels: [entailment, neutral, contradiction]
data:
  skip_labels: ["-", "-1"]
  length: 128

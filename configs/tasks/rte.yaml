# GLUE: textual entailment.
task:
  labels: [entailment, not_entailment]
data:
  length: 128

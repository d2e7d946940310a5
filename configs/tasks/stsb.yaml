# GLUE: the similarity of two sentences, from 0 to 5.
task:
  kind: regression
data:
  length: 128

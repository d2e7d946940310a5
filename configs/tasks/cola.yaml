# GLUE: whether a sentence is acceptable. The files have no header.
task:
  metric: matthews
data:
  header: [source, label, mark, sentence]
  length: 128

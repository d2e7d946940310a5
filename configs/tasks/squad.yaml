# SQuAD 1.1: the answer is a span of the context.
task:
  kind: question_answering
data:
  length: 384

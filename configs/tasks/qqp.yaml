# GLUE: duplicate questions. Its official scores are F1 and accuracy.
task:
  metric: f1
data:
  header: [id, qid1, qid2, question1, question2, is_duplicate]
  length: 128

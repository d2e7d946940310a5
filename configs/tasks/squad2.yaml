# SQuAD 2.0: there may be no answer.
preset: squad
task:
  no_answer: true

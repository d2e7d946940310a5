# Any number of labels for each text or pair of your own.
task:
  kind: multilabel

# A label for each text or pair of your own.
task:
  kind: classification

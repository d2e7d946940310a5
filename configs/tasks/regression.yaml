# A number for each text or pair of your own.
task:
  kind: regression

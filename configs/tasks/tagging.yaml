# A tag for each word.
task:
  kind: tagging

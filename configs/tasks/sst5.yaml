# Five grades of sentiment, from the labelled trees.
data:
  length: 128

# Coreference by span ranking, from CoNLL-2012 files. An example is a whole document.
task:
  kind: coreference
data:
  length: 128  # of each window in which the backbone reads a document
train:
  batch_size: 1
  epochs: 20

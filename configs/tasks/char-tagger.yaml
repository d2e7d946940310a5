# The tagger of dos Santos and Zadrozny (2014), which needs no language model.
# init_from may name word vectors to start from: a word2vec run, or a word2vec or GloVe file.
task:
  kind: tagging
  method: window
  crf: true

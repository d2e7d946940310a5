"""The jobs that turn files into files: embedding a corpus, and training a vocabulary."""

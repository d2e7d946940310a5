# GLUE: paraphrases in the news. Its official scores are accuracy and F1.
data:
  length: 128

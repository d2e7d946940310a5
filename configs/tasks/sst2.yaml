# GLUE: the sentiment of film reviews.
data:
  length: 128

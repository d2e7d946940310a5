# GLUE: whether a sentence answers a question.
preset: rte

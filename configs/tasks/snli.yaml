# Inference about captions.
preset: mnli

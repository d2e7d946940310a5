"""Pre-training: objectives, corpora for a run, and planning for a TPU."""

"""Fine-tuning a model's vectors, for sentences or for senses. The result has no head."""

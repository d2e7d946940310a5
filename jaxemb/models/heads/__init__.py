"""What pre-training and tasks put on top of a model."""

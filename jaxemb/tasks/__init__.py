"""Fine-tuning, evaluating and predicting. A task is examples, a loss, decoding and scores."""

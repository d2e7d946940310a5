"""Looking at what the vectors know: neighbours, senses, predictions and probes."""

"""Looking at what the vectors know: neighbours, senses, guesses and probes."""

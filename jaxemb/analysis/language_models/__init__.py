"""What a language model expects: scores, surprisal, masks and translations."""

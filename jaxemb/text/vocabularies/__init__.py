"""Vocabularies of words and of pieces, and the algorithms that learn them."""

"""Words, subwords, characters and vocabularies. No JAX, and no files."""

"""Prepared corpora, and the batch for a step as a pure function of the seed. No JAX."""

"""From raw text to a prepared corpus, and reading one. No JAX."""

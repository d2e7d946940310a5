"""From tokens to rows: special tokens, pairs, truncation, windows and packing. No JAX."""

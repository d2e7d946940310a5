"""Reading users' files and writing results. No JAX."""

"""The batch for a step, as a pure function of the seed and the step's number. No JAX."""

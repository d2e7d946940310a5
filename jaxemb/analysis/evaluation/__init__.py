"""Scoring a model on benchmarks and probes."""

"""Benchmarks of what the models learn."""

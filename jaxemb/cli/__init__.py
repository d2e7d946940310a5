"""Argument parsing. Commands import what they need when they run, so --help needs no JAX."""

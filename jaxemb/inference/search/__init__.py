"""Exact search among sentence vectors."""

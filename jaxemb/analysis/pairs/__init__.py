"""Comparing texts with each other: search, word alignment and BERTScore."""

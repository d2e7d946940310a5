"""Folders of transformers and sentence-transformers, on disk or on the hub."""

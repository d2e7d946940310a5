"""Paths on this machine and in buckets: finding, writing and locking them."""

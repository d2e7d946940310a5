"""Paths on this machine and in buckets: finding, writing and claiming them."""

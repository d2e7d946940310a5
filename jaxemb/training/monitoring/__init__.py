"""Watching a run: its metrics, its speed, and whether it has diverged."""

"""The layouts that have a word on each line."""

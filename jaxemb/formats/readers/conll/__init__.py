"""The formats that have a word on each line."""

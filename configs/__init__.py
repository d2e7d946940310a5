"""Presets, and samples to try: a model-written text, with model-labelled tags and topics."""

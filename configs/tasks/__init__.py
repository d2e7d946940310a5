"""The fine-tuning presets."""

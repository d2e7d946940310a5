"""The presets. This folder ships in the wheel as jaxemb.configs."""

"""The gin presets."""

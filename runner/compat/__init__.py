"""Reads Dopamine's gin files, checkpoints, logs and published curves."""

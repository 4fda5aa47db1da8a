"""Dopamine's replay files, read and written."""

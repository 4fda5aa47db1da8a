"""Environments that Python steps on the host: Gymnasium's, and Atari's emulators."""

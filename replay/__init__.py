"""Replay buffers and the files they live in. NumPy only: nothing here imports JAX."""

"""Replay buffers and the files they live in. NumPy only: nothing here imports JAX."""

from replay import released_modules

released_modules.install()

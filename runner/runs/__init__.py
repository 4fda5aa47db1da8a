"""The run directory: its lock, checkpoints and saved agents."""

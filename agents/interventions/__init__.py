"""Periodic changes to the weights and the optimizer state, made on the host."""

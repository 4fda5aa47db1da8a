"""Iterations, phases, the loop and its stop rules."""

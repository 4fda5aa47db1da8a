"""Gin files, flags, the resolved config and users' modules."""

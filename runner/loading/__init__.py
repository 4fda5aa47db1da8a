"""Loads settings, code and agents: from gin files, and from stored runs."""

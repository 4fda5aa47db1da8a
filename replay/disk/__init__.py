"""Checksummed files, and the segments that a replay is saved as."""

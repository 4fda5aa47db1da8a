"""Which runs are seeds of one group, what the groups are called, and which may be compared."""

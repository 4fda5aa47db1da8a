"""How a run starts: from a fork or other weights, with its replay placed and settings checked."""

"""How programs are compiled, timed and given memory."""

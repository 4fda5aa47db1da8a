"""All that knows Dopamine's run files."""

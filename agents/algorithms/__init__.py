"""One short file for each agent: its outputs, its policy and its loss."""

"""From frames to actions: frame stacks and exploration."""

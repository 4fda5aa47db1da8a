"""The pure core of every agent, and the executor that compiles it and holds its state."""

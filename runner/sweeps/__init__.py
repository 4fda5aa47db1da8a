"""Many runs: their plan, their state, and running them here or on Slurm."""

"""From files to `Run`s: ours, Dopamine's and published ones."""

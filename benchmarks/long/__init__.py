"""Checks at full size, which take hours on two cores. `make test-long` runs them."""

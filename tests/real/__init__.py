"""Against parts that we did not write, all on loopback. `make test-real` runs these."""

"""What the tests and the benchmarks share: tiny models, forked ranks, and references that we did not write."""

"""`make bench`: figures for docs/performance.md, on the tests' fake provider."""

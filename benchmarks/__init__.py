"""asv benchmarks. Run them with `make bench`."""

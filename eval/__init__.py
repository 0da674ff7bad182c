"""Benchmarks of s3match and its peers. Run them from a checkout, as `python -m eval.<name>`."""

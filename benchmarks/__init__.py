"""Benchmarks of shufcache. Each command is a module: `python -m benchmarks.speed --help`."""

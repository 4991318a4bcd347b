"""Benchmarks: `python -m benchmarks --help`, and docs/performance.md."""

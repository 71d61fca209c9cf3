"""Benchmarks of tipray. Run ``python -m benchmarks --help``, and see docs/benchmarks.md."""

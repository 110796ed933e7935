"""Run from the repository root, with the `bench` extra: `python -m benchmarks.NAME`."""

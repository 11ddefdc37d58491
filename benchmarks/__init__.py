"""Every figure in docs/benchmarks.md. `python -m benchmarks --help` says how to measure them."""

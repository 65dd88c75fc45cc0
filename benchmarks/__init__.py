"""Benchmarks of the engines against PyTorch baselines. Run `python -m benchmarks --help`."""

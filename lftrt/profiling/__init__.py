"""Latency and memory profiling of a bundle, with no dependencies beyond those of running it."""

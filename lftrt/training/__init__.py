"""Trains and fine-tunes the networks."""

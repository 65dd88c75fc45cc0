"""The build pipeline, from a checkpoint to a validated bundle."""

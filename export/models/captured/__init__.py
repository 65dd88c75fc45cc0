"""The default fused form: a graph that is recorded from one run of the reference network, and replayed per target."""

"""`lftrt run`: reads light fields and sequences, runs one or two engines on them, and writes the results."""

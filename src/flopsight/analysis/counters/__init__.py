"""Hardware counters, as an independent check of a FLOP count."""

"""Hardware counters as a witness to a count."""

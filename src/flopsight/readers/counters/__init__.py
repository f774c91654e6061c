"""Hardware counters, from files and from Prometheus."""

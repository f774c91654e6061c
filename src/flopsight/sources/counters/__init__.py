"""Hardware counters, from the files that monitors and exporters write."""

"""Framework callbacks, metric sinks and the launcher."""

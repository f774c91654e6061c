"""From a log to a report."""

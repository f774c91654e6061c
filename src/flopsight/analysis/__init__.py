"""From work, time and a peak to a report."""

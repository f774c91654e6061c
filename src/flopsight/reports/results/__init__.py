"""The result of each command, and the sections of a report."""

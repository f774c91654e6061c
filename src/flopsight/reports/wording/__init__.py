"""What each kind of result, and each section of a report, shows. `dispatch` is the entry point."""

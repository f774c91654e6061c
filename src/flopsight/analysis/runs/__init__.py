"""One module for each kind of evidence, which turns what its reader found into a `Run`."""

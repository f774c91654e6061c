"""Everything that imports torch, and every use of a private torch API."""

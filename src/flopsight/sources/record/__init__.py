"""The stored format of a metered run."""

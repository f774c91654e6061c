"""The catalogue of accelerators, their peaks, and what this machine has."""

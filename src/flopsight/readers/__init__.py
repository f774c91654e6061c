"""Readers of evidence that other tools wrote."""

"""Metering JAX. None of this needs torch."""

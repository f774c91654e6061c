"""Measuring a running job."""

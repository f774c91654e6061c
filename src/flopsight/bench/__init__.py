"""Measuring what a device can do."""

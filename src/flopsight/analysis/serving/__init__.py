"""Inference that was watched or metered."""

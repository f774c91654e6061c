"""From PyTorch profiler traces to the time that each cause took."""

"""What the meter and the tracer both need of torch: patching it, and unwrapping models."""

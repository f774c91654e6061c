"""Counting a JAX program from its jaxpr. Nothing here runs or compiles a computation."""

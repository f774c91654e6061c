"""Counting any module by watching the operators of one forward pass."""

"""Counting any module by watching the operators of one forward pass.

`trace` drives it: `build` or `clone` makes a model, `inputs` a call, and `graph` records the pass.
`matmuls`, `masks` and `routing` then read the graph, and `to_ledger` turns that into rates.
"""

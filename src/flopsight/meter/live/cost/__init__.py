"""Turning the matmuls of an observed call into `rates`, such as the FLOPs for each real token.

`call_cost` does that. It asks `row_measures` what the rows of each matmul were, `attention` which
query-key pairs a mask allowed, and `experts` how much of a mixture's work was needed.
"""

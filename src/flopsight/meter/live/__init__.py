"""Counting a live torch job from the calls and the operators that it really runs.

`tracker` hooks each model call, and `observer` records the matmuls of those that `sampling`
chooses. At the end of a step, `roles` tells its work from evaluation. `cost` turns an observed call
into rates, `scaling` predicts the rates of the calls that were not observed, and `accounting` adds
them up for the record.
"""

"""Counting a live torch job from the calls and the operators that it really runs.

`tracker` hooks each model call, and `observer` records the matmuls of those that `sampling`
chooses. At the end of a step, `roles` tells its work from evaluation. `cost` turns an observed call
into rates, `pricing` predicts the rates of the calls that were not observed, and `accounting` adds
them up for the record. `count` is what a meter uses.

The words of this package:

- A *call* is one call of a module that no other module's call contains.
- An *observed* call had each of its matmuls recorded. Of any other, only the sizes are known.
- Every call's *route* is known too: how many weights it ran, and how many autograd nodes it made.
- A *measure* is a quantity of a batch, such as its real tokens or its causal query-key pairs.
- A *rate* is the FLOPs for each unit of one measure. A call's *price* is its rates.
- A *cost formula* gives the rates of one kind of call from the sizes of its inputs.
- A *gap* names work that ran and could not be priced.
- A *routine* is a stretch of steps that are so alike that they are only logged, and counted later.
"""

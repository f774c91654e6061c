"""Counting a live torch job from the calls and the operators that it really runs.

`count` is what a meter uses. A call takes this way through the package:

1. `tracker` hooks it, and notes its `inputs` and its route, which `routes` describes.
2. `observation` records its matmuls, if it is one of the few calls that are observed.
3. At the end of the step, `roles` tells whether it was work or an evaluation.
4. `cost` turns its matmuls into rates, less the `padding`. If it was not observed, `prediction`
   gives those rates.
5. `accounting` adds it to the record.

`routine` is a shorter way for the calls of a job whose steps are all alike.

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

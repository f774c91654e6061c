"""The closed sets of values that several folders share. Records and JSON hold them as written."""

from typing import Literal

# A trace or a server may show `inference` without its phase, and counters show nothing.
Phase = Literal["train", "prefill", "decode", "inference", "unknown"]
# `traced` is recompute that a profile shows. A log may leave it `unknown`.
Recompute = Literal["none", "selective", "full", "traced", "unknown"]
# Where a count comes from. `traced` is a module's operators, and `trace` a profile's.
Origin = Literal["config", "shapes", "log", "traced", "trace", "params", "counters", "given"]
PeakBasis = Literal["datasheet", "measured", "user", "blended"]
# What limits a pass on the roofline.
Bound = Literal["compute", "memory"]
# The pass that a term of a ledger belongs to.
Stage = Literal["forward", "input_grad", "weight_grad", "recompute"]
# The part of a profile that is scored: its whole steps, or all of it.
ProfileWindow = Literal["steps", "all", "range"]
# A record or a log is broken down over its whole wall-clock time.
WaterfallWindow = Literal[ProfileWindow, "wall"]
# What a model does in a step.
Role = Literal["trained", "frozen", "generation"]

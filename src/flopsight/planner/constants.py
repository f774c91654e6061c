"""The fitted constants of the step time. Every device, framework and study shares them.

`benchmarks/plan_accuracy.py --fit` prints these values, and scores them with each study left out.
"""

from typing import NamedTuple


class Constants(NamedTuple):
    """How much of each published rate a whole job gets, and what each fixed cost is."""

    # Shares of the rates that kernels reach when they are timed alone.
    matmul_share: float = 0.814
    flash2_share: float = 0.654
    native_attention_share: float = 0.899
    memory_share: float = 0.77
    # Shares of the rated bandwidth of a node's own links, and of the network between nodes.
    link_share: float = 0.708
    network_share: float = 0.759
    # What each further rank adds to a ring's time, within a node and over the network.
    link_hop_s: float = 3.97e-06
    network_hop_s: float = 5.98e-06
    # The share of a hidden collective's time that still slows the kernels beside it.
    overlap_cost: float = 0.253
    # The host's time to call one module, such as a linear layer, in one pass.
    host_call_s: float = 5.63e-05


FITTED = Constants()

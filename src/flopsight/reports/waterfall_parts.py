"""The parts of the waterfall, in its order: each stable code, with the words that show it."""

from flopsight.core.kernel_classes import ATTENTION, COLLECTIVES, MATMUL, MEMORY_BOUND

DATA, LAUNCH, SYNC, OTHER_IDLE = IDLE = ("idle-data", "idle-launch", "idle-sync", "idle-other")
BUBBLE, WAIT, COPIES = "pipeline-bubble", "comm-wait", "copies"
RECOMPUTE, PADDING, UNREACHABLE = "recompute", "padding", "unreachable"
MODEL, UNEXPLAINED = "model-arithmetic", "unexplained"
OTHER_PHASES = "other-phases"
GENERATION, FROZEN, OPTIMIZER = "generation", "frozen-models", "optimizer-matmuls"

OUTSIDE = (
    *("start-up", "compilation", "warm-up", "data", "checkpoint", "evaluation", OTHER_PHASES),
    *("stall", "between-steps", "restart", "profiler", "meter", "shutdown"),
)
# By the class of the kernels.
COMM = {kind: f"comm-{kind.replace('communication', 'other')}" for kind in COLLECTIVES}
MEMORY = {kind: f"memory-{kind.replace('memory', 'other')}" for kind in MEMORY_BOUND}
BELOW_PEAK = {group: f"{group}-below-peak" for group in (MATMUL, ATTENTION)}

WORDS = {
    **{name: name for name in OUTSIDE},
    GENERATION: "generation, beyond its arithmetic",
    FROZEN: "frozen models, beyond their arithmetic",
    DATA: "idle: waiting for data",
    LAUNCH: "idle: the host is behind",
    SYNC: "idle: after host synchronisation",
    OTHER_IDLE: "idle: other",
    BUBBLE: "pipeline bubble",
    WAIT: "waiting for the slowest rank",
    **{name: f"exposed {kind}" for kind, name in COMM.items()},
    **{name: f"memory-bound: {name.removeprefix('memory-')}" for name in MEMORY.values()},
    COPIES: "copies",
    RECOMPUTE: "recompute",
    OPTIMIZER: "the optimizer's matmuls",
    PADDING: "padding",
    **{name: f"{group} below peak" for group, name in BELOW_PEAK.items()},
    UNREACHABLE: "out of any kernel's reach",
    UNEXPLAINED: "unexplained",
    MATMUL: "matmul kernels",
    ATTENTION: "attention kernels",
    MODEL: "model arithmetic",
}

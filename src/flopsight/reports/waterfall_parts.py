"""The stable codes of the waterfall's parts, and their labels.

The waterfall divides a run's time into losses, from 100% of the peak down to the MFU.
"""

from flopsight.core.kernel_classes import ATTENTION, COLLECTIVES, MATMUL, MEMORY_BOUND
from flopsight.core.literals import Role

OTHER_PHASES = "other-phases"
GENERATION = "generation"
FROZEN = "frozen-models"
DATA = "idle-data"
LAUNCH = "idle-launch"
SYNC = "idle-sync"
OTHER_IDLE = "idle-other"
BUBBLE = "pipeline-bubble"
WAIT = "comm-wait"
COPIES = "copies"
GRAPHS = "graphs"
UNFUSED_ATTENTION = "unfused-attention"
LARGE_LOGITS = "large-logits"
MISALIGNED_MATMUL = "misaligned-matmul"
RECOMPUTE = "recompute"
OPTIMIZER = "optimizer-matmuls"
PADDING = "padding"
UNREACHABLE = "unreachable"
UNEXPLAINED = "unexplained"
MODEL = "model-arithmetic"

# The parts that lie outside the training steps. `data` is the wait that a meter timed, and `DATA`
# the idle device that a profile shows.
OUTSIDE = (
    *("start-up", "compilation", "warm-up", "data", "checkpoint", "evaluation", OTHER_PHASES),
    *("stall", "between-steps", "restart", "profiler", "meter", "shutdown"),
)
# The part that has the time which the components of a role lose.
OF_ROLE: dict[Role, str] = {"generation": GENERATION, "frozen": FROZEN}
IDLE = (DATA, LAUNCH, SYNC, OTHER_IDLE)
# The code for each class of kernels. The catch-all classes become `comm-other` and `memory-other`.
COMM = {kind: f"comm-{kind.replace('communication', 'other')}" for kind in COLLECTIVES}
MEMORY = {kind: f"memory-{kind.replace('memory', 'other')}" for kind in MEMORY_BOUND}
BELOW_PEAK = {group: f"{group}-below-peak" for group in (MATMUL, ATTENTION)}
# Parts that are one cause have one row, with this label.
FAMILY_OF = {
    **dict.fromkeys(MEMORY.values(), "memory-bound kernels"),
    **dict.fromkeys(COMM.values(), "exposed communication"),
}

# Each part's label, in the waterfall's order.
PART_LABELS = {
    **{name: name for name in OUTSIDE},
    "data": "waiting for data",
    "checkpoint": "checkpoints",
    OTHER_PHASES: "other phases",
    "stall": "stalls",
    "between-steps": "between the timed steps",
    "restart": "restarts",
    "profiler": "the profiler",
    "meter": "the meter",
    GENERATION: "generation below peak",
    FROZEN: "frozen models below peak",
    DATA: "idle: waiting for data",
    LAUNCH: "idle: the host is behind",
    SYNC: "idle: after host synchronisation",
    OTHER_IDLE: "idle: other",
    BUBBLE: "pipeline bubble",
    WAIT: "waiting for the slowest rank",
    **{name: f"exposed {kind}" for kind, name in COMM.items()},
    **{name: f"memory-bound: {name.removeprefix('memory-')}" for name in MEMORY.values()},
    UNFUSED_ATTENTION: "unfused attention",
    LARGE_LOGITS: "passes over the logits",
    MISALIGNED_MATMUL: "misaligned matmuls",
    COPIES: "copies",
    GRAPHS: "graphs whose kernels are hidden",
    RECOMPUTE: "recompute",
    OPTIMIZER: "the optimizer's matmuls",
    PADDING: "padding",
    **{name: f"{group} below peak" for group, name in BELOW_PEAK.items()},
    UNREACHABLE: "peak that no kernel sustains",
    UNEXPLAINED: "unexplained",
    # These two stay whole where there is no MFU to split them by.
    MATMUL: "matmul kernels",
    ATTENTION: "attention kernels",
    MODEL: "model arithmetic",
}


def is_in_a_step(part: str) -> bool:
    """A step's time includes its wait for data."""
    return part not in OUTSIDE or part == "data"


def cause_of(part: str) -> str:
    """What the parts of one row have in common: their family's label, or a lone part's code."""
    return FAMILY_OF.get(part, part)

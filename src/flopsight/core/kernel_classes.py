"""The classes of kernels."""

MATMUL, ATTENTION = ARITHMETIC = ("matmul", "attention")
MEMORY_BOUND = ("norm", "softmax", "elementwise", "optimizer", "memory")
SEND_RECV = "send-recv"
COLLECTIVES = (
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "broadcast",
    SEND_RECV,
    "communication",
)
CLASSES = (*ARITHMETIC, *MEMORY_BOUND, *COLLECTIVES)
UNKNOWN = "unknown"

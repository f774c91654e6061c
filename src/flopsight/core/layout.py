"""A parallel layout, and as much of a job's layout and software as is known."""

from typing import Literal, NamedTuple, get_args

# What the backward pass computes again:
#   selective      attention's scores
#   modules        norms and activation functions, as with Megatron's --recompute-modules
#   selective-op   all but attention and every other matmul, as in torchtitan
#   layers         some whole layers: half, unless a log says how many
#   full           every layer
RecomputePolicy = Literal["none", "selective", "modules", "selective-op", "layers", "full"]
Schedule = Literal["gpipe", "1f1b", "interleaved"]
# `te` is Transformer Engine, which picks cuDNN's kernel or FlashAttention. `sdpa` is torch's own.
AttentionKernel = Literal[
    "eager", "fused-softmax", "flash1", "flash2", "flash3", "flash4", "sdpa", "cudnn", "te"
]
# Whether a layout fits in memory. A `tight` one may not.
Fit = Literal["yes", "tight", "no"]
RECOMPUTE_POLICIES: tuple[RecomputePolicy, ...] = get_args(RecomputePolicy)
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)
ATTENTION_KERNELS: tuple[AttentionKernel, ...] = get_args(AttentionKernel)
RECOMPUTE_WORDS: dict[RecomputePolicy, str] = {
    "none": "no recompute",
    "selective": "selective recompute",
    "modules": "recompute of norms and activations",
    "selective-op": "per-operator recompute",
    "layers": "recompute of some layers",
    "full": "full recompute",
}


class ParallelLayout(NamedTuple):
    """How a step is divided among dp × tp × pp × cp devices. Expert parallelism reuses those.

    `vpp` is the number of chunks of layers on each pipeline stage. `zero` is the ZeRO stage, of
    which 3 is FSDP. `micro_batch` is the sequences in one pass of one data-parallel replica.
    """

    dp: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    zero: int = 0
    micro_batch: int = 1
    recompute: RecomputePolicy = "none"
    sequence_parallel: bool = False
    is_gpipe: bool = False

    @property
    def devices(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def schedule(self) -> Schedule | None:
        if self.pp == 1:
            return None
        if self.is_gpipe:
            return "gpipe"
        return "interleaved" if self.vpp > 1 else "1f1b"

    def describe(self) -> str:
        """In brief: "DP 16, TP 4, PP 8, VPP 5, ZeRO-1, micro-batch 1"."""
        degrees = {"DP": self.dp, "TP": self.tp, "PP": self.pp, "VPP": self.vpp}
        degrees |= {"CP": self.cp, "EP": self.ep}
        words = [f"{name} {size:,}" for name, size in degrees.items() if size > 1]
        if self.tp > 1 and not self.sequence_parallel:
            words.append("no sequence parallelism")
        if self.schedule == "gpipe":
            words.append("GPipe")
        if self.zero and self.dp * self.cp > 1:
            words.append(f"ZeRO-{self.zero}")
        words.append(f"micro-batch {self.micro_batch:,}")
        if self.recompute != "none":
            words.append(RECOMPUTE_WORDS[self.recompute])
        return ", ".join(words)

    def to_dict(self) -> dict[str, int | str | None]:
        """Its keys in JSON."""
        keys = self._asdict()
        del keys["is_gpipe"]
        return {**keys, "schedule": self.schedule}


class JobSetup(NamedTuple):
    """What the user or a job's evidence says of its layout, its software and its cluster.

    None is not known. `recomputed_layers` are those of each chunk under the policy `layers`.
    `network_bytes_per_s` is one node's, in one direction.
    """

    tp: int | None = None
    pp: int | None = None
    vpp: int | None = None
    cp: int | None = None
    ep: int | None = None
    zero: int | None = None
    micro_batch: int | None = None
    recompute: RecomputePolicy | None = None
    sequence_parallel: bool | None = None
    schedule: Schedule | None = None
    recomputed_layers: int | None = None

    framework: str | None = None
    attention: AttentionKernel | None = None
    fused_kernels: bool | None = None
    tp_overlap: bool | None = None
    dp_overlap: bool | None = None
    cuda_graphs: bool | None = None

    devices_per_node: int | None = None
    network_bytes_per_s: float | None = None

    @property
    def replica_devices(self) -> int:
        """The devices of one data-parallel replica, if the degrees that are not known are 1."""
        return (self.tp or 1) * (self.pp or 1) * (self.cp or 1)

    def with_fallback(self, other: "JobSetup") -> "JobSetup":
        """This setup, with `other`'s values where it has none."""
        known = {name: value for name, value in self._asdict().items() if value is not None}
        return other._replace(**known)

    def without_layout(self) -> "JobSetup":
        """The same software and cluster, with all of the layout left to choose."""
        return self._replace(**dict.fromkeys(LAYOUT_FIELDS))


# The fields of a setup that a search may choose.
LAYOUT_FIELDS = (*(name for name in ParallelLayout._fields if name in JobSetup._fields), "schedule")

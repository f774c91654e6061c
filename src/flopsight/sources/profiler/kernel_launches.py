"""A trace's kernels, each with its class and the operator that launched it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from flopsight.core import kernel_classes
from flopsight.core.arrays import Flags, Ints
from flopsight.sources.profiler import operator_flops
from flopsight.sources.profiler.host import LOADER, OPTIMIZER, STEP, Host
from flopsight.sources.profiler.trace import COPY, Events, Trace

COPIES = "copies"
KINDS = (*kernel_classes.CLASSES, COPIES, kernel_classes.UNKNOWN)
_COLLECTIVE_CALL = r"(nccl|gloo|xccl|mpi|ucc):\w|c10d::|_c10d_functional::|symm_mem::"
_HOST_COLLECTIVE = r"(gloo|mpi|ucc):\w"
_HOST_WORK = (
    r"(?!c10d|_c10d|autograd::|torch::|profiler::|fsdp::|FSDP::|_dtensor)\w+::"
    r"|Torch-Compiled Region|CompiledFunction"
)
_SPELLINGS = {
    "all-to-all": "alltoall",
    "reduce-scatter": "reducescatter",
    "all-gather": "allgather",
    "all-reduce": "allreduce",
    "broadcast": "broadcast",
    kernel_classes.SEND_RECV: "send|recv",
}


@dataclass(frozen=True, kw_only=True)
class Work:
    """`kind` indexes `KINDS`. `operator` is a row of the host's, and -1 where none is known.

    `launched` and `queued` are when the launch began and ended, and -1 if it is not in the trace.
    A host's operator is `hollow` if it calls no other.
    """

    events: Events
    kind: Ints
    operator: Ints
    launched: Ints
    queued: Ints
    recomputed: Flags
    hollow: Flags

    def of(self, *kinds: str) -> Flags:
        return np.array([kind in kinds for kind in KINDS])[self.kind]


def _classified(names: list[str], used: Ints, classify: Callable[[str], str]) -> Ints:
    distinct, index = np.unique(used, return_inverse=True)
    return np.array([KINDS.index(classify(names[name])) for name in distinct], np.int8)[index]


def _collective(text: str) -> str:
    text = re.sub("[^a-z]", "", text.lower())
    found = (kind for kind, spelling in _SPELLINGS.items() if re.search(spelling, text))
    return next(found, "communication")


def _formulas(host: Host) -> Flags:
    return np.array([operator_flops.group_of(name) is not None for name in host.names])[
        host.ops.name
    ]


def _group(name: str) -> str:
    return operator_flops.group_of(name) or kernel_classes.UNKNOWN


def on_device(trace: Trace, host: Host, classify: Callable[[str], str]) -> Work:
    """A kernel's correlation names its launch, which lies inside its operator."""
    events, calls, ops = trace.device, trace.calls, host.ops
    order = np.argsort(calls.link)
    found = np.searchsorted(calls.link[order], events.link)
    call = np.append(order, -1)[found]
    call[(np.append(calls.link, -1)[call] != events.link) | (events.link < 0)] = -1
    places = np.append(host.place(calls), -1)[call]

    kind = _classified(trace.names, events.name, classify)
    kind[events.tag == COPY] = KINDS.index(COPIES)
    counted = host.outermost(_formulas(host), places)
    nearest = host.innermost(host.named(r"(?!autograd::|torch::)\w+::|triton_"), places)
    work = Work(
        events=events,
        kind=kind,
        operator=np.where(counted >= 0, counted, nearest),
        launched=np.append(calls.start, -1)[call],
        queued=np.append(calls.end, -1)[call],
        recomputed=host.recomputing(places),
        hollow=np.zeros(len(events), bool),
    )
    # A matmul's kernel may have any name. Beside a known one, a transpose is a transpose.
    unknown = work.of(kernel_classes.UNKNOWN, *kernel_classes.ARITHMETIC)
    alone = ~np.isin(counted, counted[unknown]) & work.of(*kernel_classes.MEMORY_BOUND)
    rows = (counted >= 0) & (unknown | alone)
    kind[rows] = _classified(trace.names, ops.name[counted[rows]], _group)
    rows = (
        work.of(kernel_classes.UNKNOWN)
        & np.append(host.named("aten::(?!.*(mm|conv|rnn))"), False)[nearest]
    )
    kind[rows] = _classified(trace.names, ops.name[nearest[rows]], classify)

    # One kernel serves every collective of some libraries, so the call says more than its name.
    talk = np.flatnonzero(work.of(*kernel_classes.COLLECTIVES))
    caller = host.outermost(host.named(_COLLECTIVE_CALL), places[talk])
    for row, op in zip(talk.tolist(), caller.tolist(), strict=True):
        said = trace.details[events.detail[row]].collective
        said += trace.names[ops.name[op]] if op >= 0 else ""
        if said and (found_kind := _collective(said)) != "communication":
            kind[row] = KINDS.index(found_kind)
    _mark_optimizer(work, host, places)
    return work


def on_host(trace: Trace, host: Host, classify: Callable[[str], str]) -> Work:
    """The operators of the training thread stand for kernels. Any thread may run a collective."""
    ops, candidates = host.ops, host.named(_HOST_WORK)
    marks = steps if (steps := host.named(STEP)).any() else candidates
    lanes = np.bincount(ops.lane[marks], (ops.end - ops.start)[marks], minlength=1)
    own = np.isin(ops.lane, [lanes.argmax(), *np.unique(ops.lane[host.nodes])])
    own &= host.outermost(host.named(LOADER), host.place(ops)) < 0
    formulas = _formulas(host) & own
    compiled = host.named("Torch-Compiled|CompiledFunction")
    parts = (
        (host.tops(formulas), _group),
        (host.tops(candidates & own & ~formulas & ~compiled), classify),
        (host.tops(compiled & own), classify),
        (np.flatnonzero(host.named(_HOST_COLLECTIVE)), _collective),
    )
    rows = np.concatenate([chosen for chosen, _ in parts])
    kind = np.concatenate([_classified(trace.names, ops.name[r], name) for r, name in parts])
    # What holds a matmul, or lies inside one, is no arithmetic of its own.
    others = np.arange(len(rows)) >= len(parts[0][0])
    kind[others & host.named("aten::", ops[rows]) & (kind < len(kernel_classes.ARITHMETIC))] = (
        KINDS.index("memory")
    )
    events = replace(ops[rows], tag=np.zeros(len(rows), np.int8))
    places = host.place(events)
    work = Work(
        events=events,
        kind=kind,
        operator=rows,
        launched=events.start,
        queued=events.start,
        recomputed=host.recomputing(places),
        hollow=host.hollow(rows),
    )
    _mark_optimizer(work, host, places)
    return work


def _mark_optimizer(work: Work, host: Host, places: Ints) -> None:
    """An optimizer's matmuls, as Muon has, are not the model's."""
    stepping = host.outermost(host.named(OPTIMIZER), places) >= 0
    if not (host.outermost(host.named(OPTIMIZER), host.place(host.ops[host.nodes])) >= 0).any():
        # With a closure, the whole step runs inside the optimizer's.
        work.kind[stepping & ~work.of(*kernel_classes.COLLECTIVES, COPIES)] = KINDS.index(
            "optimizer"
        )

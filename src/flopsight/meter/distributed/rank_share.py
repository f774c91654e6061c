"""A rank's place in a job that is split among many."""

import sys
import zlib
from typing import Any

from flopsight.core.errors import InputError
from flopsight.core.finding import Finding
from flopsight.core.finding_codes import Code
from flopsight.core.record import RankLog, check_layout
from flopsight.meter import batch_inputs
from flopsight.meter.options import MeterOptions

_KINDS = ("tp", "pp", "cp", "ep")
_CHECKED_TOKENS = 4096
SLICED_BY_HAND = Code.SHARD_SCALED.warning(
    message="Each rank holds a slice of the model as plain weights, so the count is the sum of the "
    "slices' work. A layer that every rank holds whole is counted once per rank.",
    action="Give --model, or give the meter the model's config, for an exact count.",
)


class Share:
    """This rank's place in the job. `stage` is its pipeline stage, and None without a pipeline.

    Weights that `is_sliced_by_hand` or that sharding `has_flattened` have lost their whole shapes.
    """

    def __init__(self, module: Any, options: MeterOptions, log: RankLog) -> None:
        self.degrees = dict.fromkeys(_KINDS, 1)
        self.stage: int | None = None
        self.findings: list[Finding] = []
        self.has_flattened = False
        has_split_weights = False
        given = {kind: n for kind in _KINDS if (n := getattr(options, kind))}
        if log.world_size > 1 and "torch" in sys.modules:
            from flopsight.meter.distributed.layout import find

            found = find(module)
            self.degrees |= found.degrees
            self.stage, self.has_flattened = found.stage, found.flat
            has_split_weights = bool(found.split)
            if found.unknown and not given:
                self.findings.append(_unknown(found.unknown))
        self.degrees |= given
        try:
            check_layout(log.world_size, *(self.degrees[kind] for kind in _KINDS[:3]))
        except InputError as error:
            self.degrees = dict.fromkeys(_KINDS, 1)
            self.findings.append(_unread(error))
        is_sliced = self.degrees["tp"] > 1 or self.degrees["ep"] > 1
        self.is_sliced_by_hand = is_sliced and not has_split_weights
        pp = self.degrees["pp"]
        if pp == 1:
            self.stage = None
        elif self.stage is None:
            self.stage = log.rank * pp // log.world_size


def batch_id(data: Any) -> int | None:
    """A checksum of a batch's main input."""
    if not batch_inputs.is_tensor(data) or hasattr(data, "_local_tensor") or data.requires_grad:
        return None
    return zlib.crc32(str(data.flatten()[:_CHECKED_TOKENS].tolist()).encode())


def _unknown(dimensions: set[str]) -> Finding:
    return Code.LAYOUT_UNKNOWN.warning(
        message=f"The device mesh has the dimension {', '.join(sorted(dimensions))}, whose kind is "
        "not known. Its ranks are counted as data-parallel.",
        action="If they share their batches, give --tp, --pp or --cp, or the same to the meter.",
    )


def _unread(error: InputError) -> Finding:
    return Code.LAYOUT_UNREAD.warning(
        message=f"Every rank is counted as data-parallel: {error}",
        action="Correct --tp, --pp and --cp. `flopsight report` takes the first two.",
    )

"""What the rows of each matmul in an observed call are: tokens, labels, sequences or none of them.

A matmul on the tokens is then priced on the real ones, which leaves out padding.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from flopsight.core.measures import TARGET, TOKENS
from flopsight.meter.live.calls import ForwardMatmul
from flopsight.meter.live.cost.attention import is_on_target_side
from flopsight.meter.live.cost.experts import RoutedExperts
from flopsight.meter.live.cost.other_inputs import OtherInputs
from flopsight.meter.live.models import LiveModel, without_layer_numbers
from flopsight.meter.live.tokens import (
    CALLS,
    LABELS,
    OWN_TOKENS,
    REAL_FRAMES,
    ROWS,
    SHIFTED_LABELS,
    SHIFTED_TOKENS,
    CallTokens,
)

_MatmulRows = tuple[ForwardMatmul, int]


class RowMeasures:
    """`candidate_paths` are the submodules in which each matmul may have run.

    The `tokens` include the `added_positions` that the model has put before each row.
    """

    def __init__(
        self,
        *,
        model: LiveModel,
        candidate_paths: Mapping[ForwardMatmul, Sequence[str]],
        tokens: CallTokens,
        added_positions: int,
        latent_lengths: Collection[int],
        experts: RoutedExperts,
        other_inputs: OtherInputs | None,
    ) -> None:
        self._model, self._candidate_paths = model, candidate_paths
        self._tokens, self._added_positions = tokens, added_positions
        self._experts, self._other_inputs = experts, other_inputs
        self._latent_lengths = latent_lengths

    def by_matmul(self) -> dict[ForwardMatmul, str]:
        """A site is one weight in one submodule. Chunks and experts share its rows."""
        sites: dict[object, list[_MatmulRows]] = defaultdict(list)
        # A fused loss makes its gradients in the forward pass, each with the same three sizes.
        first_alike: dict[object, ForwardMatmul] = {}
        on_tables = self.on_identity | self._on_position_tables()
        for forward in self._candidate_paths:
            if forward.keys or forward in on_tables:
                continue
            first = first_alike.setdefault((forward.path, forward.matmul.signature), forward)
            matmul, path = first.matmul, self._candidate_paths[first][-1]
            if forward in self._experts:
                path = without_layer_numbers(path)
            rows = matmul.batch * matmul.rows - matmul.extra_rows
            sites[path, matmul.weight_shape].append((forward, rows))
        measures = {}
        for members in sites.values():
            measures.update({forward: CALLS for forward, _ in members})
            members = self._part_on_tokens(members) or members
            measure = self._measure_of_site(members[0][0], [rows for _, rows in members])
            measures.update({forward: measure for forward, _ in members})
        if not (self._other_inputs or self._tokens.target_width):
            unexplained = [forward for forward, measure in measures.items() if measure != TOKENS]
            measures.update(dict.fromkeys(self._sharing_the_tokens(unexplained), TOKENS))
        return measures | dict.fromkeys(on_tables, CALLS)

    @cached_property
    def _layers_on_tokens(self) -> set[str]:
        """The paths of those that were given the tokens as [rows, length], or the other way."""
        rows, width = self._tokens.rows, self._tokens.width
        layouts = (rows, width), (width, rows)
        return {forward.path for forward in self._candidate_paths if forward.input_axes in layouts}

    @cached_property
    def on_identity(self) -> set[ForwardMatmul]:
        """Those that run a layer on an identity matrix beside the tokens, as DoRA does.

        Its first adapter is given a square matrix, and its second one the result.
        """
        found: set[ForwardMatmul] = set()
        previous = None
        for forward in self._candidate_paths:
            is_square = forward.input_axes == (forward.matmul.inner,)
            takes_result = (
                previous and previous in found and forward.input_axes == previous.input_axes
            )
            if (is_square or takes_result) and forward.path in self._layers_on_tokens:
                found.add(forward)
            previous = forward
        return found

    def _on_position_tables(self) -> set[ForwardMatmul]:
        """Those on a whole embedding table as one row, such as DeBERTa's relative positions."""
        found = set()
        holders = {path.rpartition(".")[0] for path in self._layers_on_tokens}
        for forward in self._candidate_paths:
            length = forward.matmul.rows
            is_one_row = forward.input_axes == (1, length) and length > self._tokens.width
            is_table = (length, forward.matmul.inner) in self._model.embedding_shapes
            if is_one_row and is_table and forward.path.rpartition(".")[0] in holders:
                found.add(forward)
        return found

    def _sharing_the_tokens(self, unexplained: list[ForwardMatmul]) -> list[ForwardMatmul]:
        """Those of numbered modules that divide the tokens unevenly, as experts do by `argmax`."""
        alike: dict[object, list[ForwardMatmul]] = defaultdict(list)
        for forward in unexplained:
            alike[without_layer_numbers(forward.path), forward.matmul.weight_shape].append(forward)
        found = []
        for members in alike.values():
            rows = [forward.matmul.batch * forward.matmul.rows for forward in members]
            is_uneven = len(set(rows)) > 1 and len({forward.path for forward in members}) > 1
            if (
                is_uneven
                and max(rows) < self._tokens.positions
                and _is_multiple(rows, self._tokens.positions)
            ):
                found += members
        return found

    def _part_on_tokens(self, members: list[_MatmulRows]) -> list[_MatmulRows]:
        """Of a weight that also runs on something else, as DoRA's do on an identity matrix."""
        positions = self._tokens.positions
        if members[0][0] in self._experts or _is_multiple([rows for _, rows in members], positions):
            return []
        return [(forward, rows) for forward, rows in members if _is_multiple([rows], positions)]

    def _measure_of_site(self, forward: ForwardMatmul, rows: list[int]) -> str:
        tokens, path = self._tokens, self._candidate_paths[forward][-1]
        if tokens.clip_shares:
            # A layer that runs on one pooled row for each clip, or on latents, has no padding.
            clips = len(tokens.clip_shares)
            is_on_latents = any(max(rows) in (n, clips * n) for n in self._latent_lengths)
            return CALLS if is_on_latents or max(rows) <= clips else REAL_FRAMES
        if forward.inside_tower or not tokens.rows:
            return CALLS
        side = TARGET if is_on_target_side(path, tokens) else ""
        units = {side + TOKENS: self._positions(side)}
        if self._added_positions:
            units[OWN_TOKENS] = tokens.positions - tokens.rows * self._added_positions
        if not side:
            units[SHIFTED_TOKENS] = tokens.positions - tokens.rows
        units |= {LABELS: tokens.labels[0], SHIFTED_LABELS: tokens.labels[1]}
        fitting = [measure for measure, n in units.items() if _is_multiple(rows, n)]
        is_one_for_each_row = max(rows) == min(rows) == tokens.rows
        # With other inputs, such as images, a matmul may have the tokens' rows by chance.
        if self._other_inputs and forward not in self._experts and any(rows):
            fitting = [measure for measure in fitting if max(rows) <= units[measure]]
            if not fitting and path == forward.path:
                self._model.paths_without_tokens.add(path)
            # Any other operand may have a new shape in each call, and would be a new site.
            if forward.matmul.weight_shape in self._model.weight_paths:
                site = path, forward.matmul.weight_shape
                if not self._other_inputs.record_fit((*site, TOKENS), bool(fitting)):
                    is_on_rows = self._other_inputs.record_fit((*site, ROWS), is_one_for_each_row)
                    return ROWS if is_on_rows else CALLS
        if not fitting:
            return ROWS if is_one_for_each_row else CALLS
        return next((measure for measure in fitting if units[measure] == max(rows)), fitting[0])

    def _positions(self, side: str) -> int:
        return self._tokens.rows * (self._tokens.target_width if side else self._tokens.width)


def _is_multiple(rows: list[int], unit: int) -> bool:
    return unit > 0 and sum(rows) > 0 and sum(rows) % unit == 0

"""A walk through a jaxpr and all that it calls, which notes its matmuls, masks and embeddings."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from flopsight.counting.jaxpr import attention_kernels, masks, matmuls
from flopsight.counting.jaxpr.attention_kernels import FusedAttention
from flopsight.counting.jaxpr.masks import Formula
from flopsight.counting.jaxpr.matmuls import Matmul, Purpose
from flopsight.counting.jaxpr.values import Scores, Value, dtype_of, is_float, results_of, shape_of
from flopsight.counting.xla_formulas import EVERY_PAIR, Shape, Share, sorted_sizes

_OPEN_LOOP = (
    "the iterations of a while loop after the first, whose number the program does not show"
)
_HIDDEN_ARITHMETIC = re.compile(r"(?i)attn|attention|gemm|matmul|conv(?!ert)|rnn|lstm|moe|triton")
# Inside a kernel these read a block, or repeat it along its rows.
_KERNEL_READS = ("get", "tile", "repeat")


class Embedding(NamedTuple):
    """A lookup of `ids_shape` rows in a table of `table_size`, which runs so many `times`."""

    table_number: int | None
    table_size: int
    ids_shape: Shape
    times: int


class _Place(NamedTuple):
    """Where a jaxpr is called: under which names, and how often over all the devices.

    Each of `axes` is a mesh axis of a `shard_map` around it, with its size. The work differs
    between the devices along the `split_axes`, and is the same along the others.
    """

    scope: str = ""
    times: int = 1
    axes: tuple[tuple[str, int], ...] = ()
    split_axes: frozenset[str] = frozenset()
    tracks_varying: bool = False  # Each array's type says along which axes it differs.
    in_kernel: bool = False


@dataclass
class Walk:
    """What has been found so far. `forward_inputs` are those that a differentiated pass reads."""

    matmuls: list[Matmul] = field(default_factory=list)
    kernel_masks: list[Formula] = field(default_factory=list)
    embeddings: list[Embedding] = field(default_factory=list)
    forward_inputs: set[int] = field(default_factory=set)
    gaps: list[str] = field(default_factory=list)
    # As an ensemble's or the experts' are. Their gradients look like attention's.
    has_batched_weights: bool = False
    # For each mesh, the axes along which a forward pass's `shard_map` splits its work.
    _forward_splits: dict[Any, set[str]] = field(default_factory=dict)
    _shares: dict[Formula, Share] = field(default_factory=dict)

    def program(self, jaxpr: Any, inputs: Sequence[Value]) -> None:
        """`inputs` are the values of its constants and then of its arguments."""
        self._equations(jaxpr, inputs, _Place())

    def _jaxpr(self, jaxpr: Any, inputs: Sequence[Value], place: _Place) -> list[Value]:
        if hasattr(jaxpr, "consts"):
            inputs = [*(Value(masks.constant(each)) for each in jaxpr.consts), *inputs]
            jaxpr = jaxpr.jaxpr
        return self._equations(jaxpr, inputs, place)

    def _equations(self, jaxpr: Any, inputs: Sequence[Value], place: _Place) -> list[Value]:
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, inputs, strict=True)) if len(inputs) == len(variables) else {}

        def read(variable: Any) -> Value:
            if hasattr(variable, "val"):
                return Value(masks.constant(variable.val))
            return _with_default_formula(values.get(variable, Value()), variable, place)

        for equation in jaxpr.eqns:
            names = str(equation.source_info.name_stack)
            here = place._replace(scope=f"{place.scope}/{names}") if names else place
            results = self._equation(equation, list(map(read, equation.invars)), here)
            values.update(zip(equation.outvars, results, strict=False))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, operands: list[Value], place: _Place) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        inner = [each for each in params.values() if _is_jaxpr(each)]
        if not inner and _is_differentiated(place):
            self.forward_inputs.update(
                v.input_number for v in operands if v.input_number is not None
            )
        if name in matmuls.PRIMITIVES:
            return [self._matmul(equation, operands, place)]
        if attention := attention_kernels.fused_attention(equation):
            return self._fused_attention(equation, attention, operands, place)
        if name == "scan":
            return self._scan(equation, operands, place)
        if name == "while":
            return self._while(equation, operands, place)
        if name == "cond":
            return self._branches(params["branches"], operands[1:], place)
        if name == "shard_map":
            return self._shard_map(equation, operands, place)
        if name == "pallas_call":
            self._pallas_kernel(equation, place)
        elif name == "xla_pmap":
            self._jaxpr(inner[0], [], place._replace(times=place.times * params["axis_size"]))
        elif len(inner) == 1 and not name.startswith(("scatter", "reduce")):
            return self._jaxpr(inner[0], operands, place)
        elif _holds_matmuls(params.values()):
            self.gaps.append(f"the matmuls inside {name}")
        elif name in ("exp", "exp2") and operands[0].scores:
            self._softmax(operands[0], shape_of(equation.outvars[0]), place)
        elif name == "gather":
            self._gather(equation, operands, place)
        elif name in _KERNEL_READS and place.in_kernel and operands[0].is_known:
            return operands[:1]
        elif (
            name in ("add", "sub")
            and "jvp(" not in place.scope
            and (weight := self._updated_weight(operands))
        ):
            return [weight]
        elif hidden := _HIDDEN_ARITHMETIC.search(target := params.get("target_name", name)):
            self.gaps.append(f"the work of {target}, whose name has {hidden[0]!r}")
        return results_of(equation, operands)

    def _add(
        self,
        equation: Any,
        flops: int,
        purpose: Purpose,
        place: _Place,
        shapes: Sequence[Shape] = (),
        scores: Scores | None = None,
    ) -> None:
        distinct, everywhere = _device_counts(equation, place)
        flops *= place.times
        matmul = Matmul(
            scope=place.scope,
            purpose=purpose,
            dtype=matmuls.matmul_dtype(equation),
            least_flops=flops * distinct,
            most_flops=flops * distinct,
            repeated_flops=flops * (everywhere - distinct),
            signature=tuple(sorted(map(sorted_sizes, shapes))),
            scores=scores,
        )
        self.matmuls.append(matmul)

    def _matmul(self, equation: Any, operands: Sequence[Value], place: _Place) -> Value:
        purpose, shape = _purpose(place, operands), shape_of(equation.outvars[0])
        if purpose == "input_grad" and _is_weight_gradient(equation, operands):
            purpose = "weight_grad"
        flops = matmuls.flops_of(equation, purpose)
        is_batched = matmuls.has_batch_axes(equation)
        self.has_batched_weights |= is_batched and any(each.may_be_weight for each in operands[:2])
        for position in (0, 1):
            if operands[position].is_one_hot:
                if purpose == "forward" and operands[1 - position].input_number is not None:
                    self._embed(equation, operands, 1 - position, place)
                purpose = "lookup"
        weighed = next(
            (each.scores for each in operands if each.scores and each.scores.share), None
        )
        made = None if weighed or len(shape) < 2 else Scores(shape, is_batched=is_batched)
        shapes = [shape, *map(shape_of, equation.invars[:2])]
        self._add(equation, flops, purpose, place, shapes, weighed or made)
        follows_backward = purpose in ("input_grad", "weight_grad", "after_backward")
        return Value(scores=made, follows_backward=follows_backward)

    def _softmax(self, value: Value, shape: Shape, place: _Place) -> None:
        """Over a dot with no batch axis and no mask, it is a classifier's and not attention's."""
        scores, mask, share = value.scores, value.mask, EVERY_PAIR
        assert scores
        if mask and place.in_kernel:
            self.kernel_masks.append(mask)
        elif mask and value.is_score:
            # The share is of the scores, without the sinks beside them.
            share = self._allowed_share(masks.both(mask, value.is_score, shape), shape)
            of_scores = self._allowed_share(value.is_score, shape).most or 1
            share = Share(share.least / of_scores, share.most / of_scores)
        elif mask:
            share = self._allowed_share(mask, shape)
        if scores.is_batched or share.most < 1:
            for each in value.joined or (scores,):
                each.share = share

    def _allowed_share(self, mask: Formula, shape: Shape) -> Share:
        if mask not in self._shares:
            self._shares[mask] = masks.allowed_share(mask, shape)
        return self._shares[mask]

    def _fused_attention(
        self, equation: Any, attention: FusedAttention, operands: list[Value], place: _Place
    ) -> list[Value]:
        shape = attention.scores_shape
        if attention.is_backward:
            self._add(equation, attention.flops, "input_grad", place, [shape])
        else:
            if equation.primitive.name == "pallas_call":
                share = _pallas_share(equation, operands, shape)
            else:
                share = attention_kernels.cudnn_share(equation, shape)
            scores = Scores(shape, is_batched=True, share=share)
            self._add(equation, attention.flops, _purpose(place, operands), place, [shape], scores)
        return [Value(follows_backward=attention.is_backward)] * len(equation.outvars)

    def _updated_weight(self, operands: Sequence[Value]) -> Value | None:
        """A weight plus an update is that weight again, and no longer the optimizer's affair."""
        weight = next((each for each in operands if each.input_number in self.forward_inputs), None)
        is_updated = weight and any(each.follows_backward for each in operands)
        return Value(input_number=weight.input_number) if weight and is_updated else None

    def _gather(self, equation: Any, operands: Sequence[Value], place: _Place) -> None:
        table, (weights, ids) = equation.invars[0], operands
        takes_rows = equation.params["slice_sizes"] == (1, *shape_of(table)[1:2])
        is_embedding = takes_rows and is_float(table) and weights.input_number is not None
        if is_embedding and not ids.is_known and _purpose(place, operands) == "forward":
            self._embed(equation, operands, 0, place)

    def _embed(
        self, equation: Any, operands: Sequence[Value], table_at: int, place: _Place
    ) -> None:
        """The other operand is the ids, with a last axis for an index or a one-hot row."""
        table, ids = equation.invars[table_at], equation.invars[1 - table_at]
        times = place.times * _device_counts(equation, place)[0]
        number = operands[table_at].input_number
        self.embeddings.append(Embedding(number, prod(shape_of(table)), shape_of(ids)[:-1], times))

    def _scan(self, equation: Any, operands: Sequence[Value], place: _Place) -> list[Value]:
        params = equation.params
        fixed, carried = _scan_input_counts(params)
        stacked = fixed + carried
        inputs = [*operands[:fixed], *map(_in_any_iteration, operands[fixed:stacked])]
        inputs += map(_one_of_a_stack, operands[stacked:], equation.invars[stacked:])
        inside = place._replace(times=place.times * params["length"])
        return list(map(_in_any_iteration, self._jaxpr(params["jaxpr"], inputs, inside)))

    def _while(self, equation: Any, operands: Sequence[Value], place: _Place) -> list[Value]:
        params, matmuls_before = equation.params, len(self.matmuls)
        first, carried = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        inputs = [*operands[first:carried], *map(_in_any_iteration, operands[carried:])]
        results = self._jaxpr(params["body_jaxpr"], inputs, place)
        if len(self.matmuls) > matmuls_before:
            self.gaps.append(_OPEN_LOOP)
        return list(map(_in_any_iteration, results))

    def _branches(
        self, branches: Sequence[Any], operands: Sequence[Value], place: _Place
    ) -> list[Value]:
        """The cheapest branch gives the least work, and the costliest the most."""
        found, results = [], []
        for branch in branches:
            first = len(self.matmuls)
            results.append(self._jaxpr(branch, operands, place))
            found.append(self.matmuls[first:])
            del self.matmuls[first:]
        cheapest = min(found, key=lambda each: sum(matmul.least_masked_flops for matmul in each))
        costliest = max(found, key=lambda each: sum(matmul.most_masked_flops for matmul in each))
        if cheapest is costliest:
            self.matmuls += costliest
        else:
            self.matmuls += [each._replace(most_flops=0, repeated_flops=0) for each in cheapest]
            self.matmuls += [each._replace(least_flops=0) for each in costliest]
        return list(map(_from_any_branch, zip(*results, strict=True)))

    def _shard_map(self, equation: Any, operands: Sequence[Value], place: _Place) -> list[Value]:
        params = equation.params
        sizes = dict(params["mesh"].shape)
        manual = params.get("newly_manual_axes") or params.get("manual_axes") or sizes
        split = {axis for spec in params["in_specs"] for axis in _axes_of(spec)}
        of_forward = self._forward_splits.setdefault(params["mesh"], set())
        if "transpose(" not in place.scope:
            of_forward |= split
        elif of_forward:
            # What a backward pass keeps of the forward one is given as split along every axis.
            split &= of_forward
        inside = place._replace(
            axes=tuple((dict(place.axes) | {axis: sizes[axis] for axis in manual}).items()),
            split_axes=place.split_axes | split,
            tracks_varying=bool(params.get("check_vma")),
        )
        results = self._jaxpr(params["jaxpr"], _resized(operands, params["jaxpr"].invars), inside)
        return _resized(results, equation.outvars)

    def _pallas_kernel(self, equation: Any, place: _Place) -> None:
        """The kernel's own dots at each point of its grid, or else its author's estimate."""
        grid, estimate = equation.params["grid_mapping"].grid, equation.params.get("cost_estimate")
        kernel = Walk()
        kernel._jaxpr(equation.params["jaxpr"], [], _Place(in_kernel=True))
        if not kernel.matmuls:
            return
        least = sum(each.least_flops for each in kernel.matmuls)
        is_plain = least == sum(each.most_flops for each in kernel.matmuls) and not kernel.gaps
        if is_plain and all(isinstance(size, int) for size in grid):
            flops = least * prod(grid)
        elif estimate:
            flops = int(estimate.flops)
        else:
            self.gaps.append(f"the work of {attention_kernels.kernel_name(equation)}")
            return
        self._add(equation, flops, _purpose(place), place)
        self.matmuls[-1] = self.matmuls[-1]._replace(dtype=kernel.matmuls[0].dtype)


def _pallas_share(equation: Any, operands: Sequence[Value], scores_shape: Shape) -> Share:
    """The mask of an attention kernel's first block is a formula that holds for all the pairs."""
    refs = equation.params["jaxpr"].invars
    inputs = [Value()] * len(refs)
    is_splash = attention_kernels.kernel_name(equation).startswith("splash")
    if is_splash and dtype_of(equation.invars[-1]) == "int32" and operands[-1].is_known:
        # Its last operand has each query's position.
        inputs[len(operands) - 1] = Value(masks.iota(shape_of(refs[len(operands) - 1]), 0))
    kernel = Walk()
    kernel._jaxpr(equation.params["jaxpr"], inputs, _Place(in_kernel=True))
    found = (masks.allowed_share(mask, scores_shape[-2:]) for mask in kernel.kernel_masks)
    share = min(found, default=EVERY_PAIR)
    if not is_splash:
        return share
    blocks = attention_kernels.splash_block_share(equation, operands, scores_shape)
    has_segments = "segmented" in attention_kernels.kernel_name(equation)
    least = 0 if has_segments else max(blocks.least, min(share.least, blocks.most))
    return Share(least, min(share.most, blocks.most))


def _scan_input_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many inputs a scan keeps fixed, and how many it carries. The rest are stacked."""
    if "ft_in" in params:  # From JAX 0.11.
        fixed, carried, _ = params["ft_in"].unpack()
        return len(fixed), len(carried)
    return params["num_consts"], params["num_carry"]


def _holds_matmuls(params: Iterable[Any]) -> bool:
    for param in params:
        if isinstance(param, tuple | list) and _holds_matmuls(param):
            return True
        for equation in param.eqns if _is_jaxpr(param) else ():
            if equation.primitive.name in matmuls.PRIMITIVES or _holds_matmuls(
                equation.params.values()
            ):
                return True
    return False


def _is_weight_gradient(equation: Any, operands: Sequence[Value]) -> bool:
    """For a matmul of the backward pass. A convolution's other gradient flips its kernel."""
    if equation.primitive.name == matmuls.CONVOLUTION:
        return not operands[1].is_flipped
    has_weight = any(each.may_be_weight for each in operands[:2])
    is_over_rows = matmuls.sums_over_rows(equation) or not has_weight
    return is_over_rows and not matmuls.has_batch_axes(equation)


def _is_jaxpr(value: object) -> bool:
    return hasattr(value, "eqns")


def _is_differentiated(place: _Place) -> bool:
    return "jvp(" in place.scope and _purpose(place) == "forward"


def _purpose(place: _Place, operands: Sequence[Value] = ()) -> Purpose:
    """JAX names the transformations that made an equation."""
    if "rematted_computation" in place.scope:
        return "recompute"
    if "transpose(" in place.scope:
        return "input_grad"
    if "jvp(" not in place.scope and any(each.follows_backward for each in operands):
        return "after_backward"
    return "forward"


def _with_default_formula(value: Value, variable: Any, place: _Place) -> Value:
    """A kernel is read at the first point of its grid, and in the first iteration of its loops."""
    if value.formula:
        return value
    dtype, shape = dtype_of(variable), shape_of(variable)
    if place.in_kernel and dtype.startswith("int") and not shape:
        return value._replace(formula=masks.constant(0))
    return value._replace(formula=masks.unknown(shape, dtype))


def _in_any_iteration(value: Value) -> Value:
    """What holds of a loop's carried or stacked array."""
    return value._replace(formula=None, scores=None, mask=None, joined=(), is_score=None)


def _one_of_a_stack(stack: Value, variable: Any) -> Value:
    """What a scan's body is given of an array, which may hold a mask for each layer."""
    part = _in_any_iteration(stack)
    if stack.formula and is_float(variable):
        return part._replace(formula=masks.any_part_of(stack.formula, shape_of(variable)[1:]))
    return part


def _from_any_branch(values: Sequence[Value]) -> Value:
    """Scores that only some branches mask have the first such branch's mask, or none."""
    masked = next((value for value in values if value.mask), None)
    if masked and masked.mask and len({value.mask for value in values}) > 1:
        shape = masked.mask.shape
        mask = masks.combine("or", shape, masked.mask, masks.unknown(shape))
        return masked._replace(mask=mask)
    is_same = len({value.formula for value in values}) == 1
    return values[0] if is_same else values[0]._replace(formula=None)


def _resized(values: Sequence[Value], variables: Sequence[Any]) -> list[Value]:
    """A formula does not hold for a device's part of its array."""
    return [
        value
        if value.formula and value.formula.shape == shape_of(each)
        else _in_any_iteration(value)
        for value, each in zip(values, variables, strict=True)
    ]


def _axes_of(spec: Any) -> list[str]:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return [axis for entry in entries for axis in entry if axis is not None]


def _device_counts(equation: Any, place: _Place) -> tuple[int, int]:
    """On how many devices an equation does work of their own, and on how many it runs."""
    result = equation.outvars[0].aval
    split = place.split_axes
    if place.tracks_varying:
        split = getattr(getattr(result, "mat", None), "varying", getattr(result, "vma", split))
    sizes = dict(place.axes)
    return prod(size for axis, size in sizes.items() if axis in split), prod(sizes.values())

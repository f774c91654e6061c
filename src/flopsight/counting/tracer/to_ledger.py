"""From the products of one trace to a ledger that holds for other batches too."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from torch import nn

from flopsight.core.ledger import FORWARD, INPUT_GRAD, RECOMPUTE, WEIGHT_GRAD, Ledger, Rate, Term
from flopsight.core.measures import CROSS, ELEMENTS, FULL, SEQUENCES, TARGET, TOKENS
from flopsight.core.workload import Workload
from flopsight.counting import conventions
from flopsight.counting.phases import for_phase, mask_label
from flopsight.counting.tracer import gaps, kernel_stubs
from flopsight.counting.tracer.gaps import INDEX, general
from flopsight.counting.tracer.graph import Graph
from flopsight.counting.tracer.inputs import Call
from flopsight.counting.tracer.matmuls import Survey, Work, find, is_matrix, reached
from flopsight.counting.tracer.routing import Routing, route
from flopsight.counting.tracer.values import Ref
from flopsight.pytorch.wrappers import pretrained

_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)


class _Scale(NamedTuple):
    """A product's cost for each unit of a measure, masked and not."""

    measure: str
    each: Fraction
    unmasked_measure: str
    unmasked_each: Fraction
    regular: bool = True


def account(
    module: nn.Module, graph: Graph, roots: list[Ref], call: Call, workload: Workload, name: str
) -> Ledger:
    training = workload.phase == "train"
    learning = reached(roots) if training else set()
    survey = find(graph.nodes, roots, learning, call.width)
    # A loss says what trains. Without one, a result may reach it by a way that cannot be seen.
    returns_everything = pretrained(module) or type(module).__module__.startswith("diffusers.")
    told = learning and (returns_everything or all(not root.shape for root in roots))
    dangling = [
        work
        for work in (survey.works if training and not told else ())
        if work.node not in learning and any(r.grad and r.state.weights for r in work.node.inputs)
    ]
    weights = dict(module.named_parameters())
    routing = route(module, graph.nodes, survey.works, call.rows * (call.width or 1))
    groups = dict(_groups(survey.works, routing))
    regions = {w.node.region for w in survey.works if w.input_grads or w.weight_grads} - {0}
    layers = {_layer(w.node.path) for w in survey.works if w.input_grads or w.weight_grads}
    recompute = "full" if workload.recompute == "none" and regions else workload.recompute

    sums: dict[tuple[str, str, str, str, str], list[Fraction]] = defaultdict(
        lambda: [Fraction(0), Fraction(0)]
    )
    irregular: dict[str, None] = {}
    head = _head(module)
    last_logits_only = workload.phase == "prefill" and not workload.all_logits
    for work in survey.works:
        scale, group, component = _scale(work, call, weights, routing), groups[work], _name(work)
        if last_logits_only and not call.width and work.node.path == head:
            # The input has no tokens, so the head's cost for one of them is its matrix.
            once = Fraction(sum(weights[name].numel() for name in work.weights))
            scale = _Scale(SEQUENCES, once, SEQUENCES, once)
        if not scale.regular:
            irregular[component] = None
        layer = _layer(work.node.path)
        if workload.recompute == "none":
            again = work.node.region in regions
        else:
            inside = layer in layers and (layer is not None or layers == {None})
            again = inside and (recompute == "full" or work.mask is not None)
        passes = {FORWARD: 1, INPUT_GRAD: work.input_grads, WEIGHT_GRAD: work.weight_grads}
        for stage, n in (passes | {RECOMPUTE: again}).items():
            if n:
                key = (
                    component + mask_label(scale.measure) * scale.regular,
                    group,
                    stage,
                    *scale[:3:2],
                )
                sums[key][0] += 2 * n * scale.each
                sums[key][1] += 2 * n * scale.unmasked_each

    terms = []
    for (component, group, stage, measure, unmasked_measure), (each, unmasked_each) in sums.items():
        rate = Rate(measure, *each.as_integer_ratio())
        unmasked = Rate(unmasked_measure, *unmasked_each.as_integer_ratio())
        terms.append(
            Term(
                component=component,
                group=group,
                stage=stage,
                rate=rate,
                unmasked=None if unmasked == rate else unmasked,
            )
        )
    terms = list(for_phase(terms, workload, bool(call.target_width), head and general(head)))

    idle = _idle(weights, survey, routing)
    busy = (key for key in weights if not f"{key}.".startswith(tuple(f"{name}." for name in idle)))
    active = round(sum(weights[key].numel() * routing.shares.get(key, 1) for key in busy))
    trainable = sum(weight.numel() for weight in weights.values() if weight.requires_grad)
    return Ledger(
        name=name,
        origin="traced",
        phase=workload.phase,
        params=sum(weight.numel() for weight in weights.values()),
        active_params=active,
        trainable_params=trainable if workload.phase == "train" else None,
        recompute=recompute,
        terms=tuple(terms),
        formulas=conventions.from_terms(active, terms, workload.phase) if call.width else {},
        gaps=tuple(gaps.gaps(survey, graph, routing, call, idle, dangling)),
        findings=tuple(gaps.findings(survey, graph, irregular)),
    )


def _head(module: nn.Module) -> str | None:
    model = pretrained(module)
    head = model.get_output_embeddings() if model and model.can_generate() else None  # type: ignore[operator]
    head = head if model else getattr(module, "lm_head", None)
    return next((name for name, part in module.named_modules() if part is head), None)


def _layer(path: str) -> str | None:
    index = INDEX.search(path)
    return path[: index.end()] if index else None


def _name(work: Work) -> str:
    path = work.node.path
    if work.mask is not None or work.node.name == kernel_stubs.SCAN:
        return general(f"{path}.{'scan' if work.mask is None else 'core'}".lstrip("."))
    name = min(work.weights, default="")
    if name.startswith(path) and len(work.weights) == 1:
        return general(name.removesuffix(".weight"))
    return general(path) or work.node.name


def _groups(works: list[Work], routing: Routing) -> Iterator[tuple[Work, str]]:
    """Groups label a count and let --verify line it up. No figure depends on them."""
    scopes = {w.node.path: "attention" for w in works if w.mask is not None}
    scopes |= {w.node.path: "mixer" for w in works if w.node.name == kernel_stubs.SCAN}
    layered = [index for index, work in enumerate(works) if _layer(work.node.path)]
    for index, work in enumerate(works):
        path = work.node.path
        parents = [path.rsplit(".", depth)[0] for depth in range(4)]
        if work.mask is not None:
            group = "attention_core"
        elif work.node.name == kernel_stubs.SCAN:
            group = "scan"
        elif work in routing.routers:
            group = "router"
        elif not work.weights.isdisjoint(routing.shares):
            group = "experts"
        elif not scopes or not work.weights:
            group = "other"
        elif layered and not layered[0] <= index <= layered[-1]:
            group = "head" if index > layered[-1] else "embedding"
        else:
            named = "attention" if _ATTENTION.search(path) else "mlp"
            group = next((scopes[p] for p in parents if p in scopes and p != _layer(path)), named)
        yield work, group


def _scale(work: Work, call: Call, weights: dict[str, nn.Parameter], routing: Routing) -> _Scale:
    cost, rows = Fraction(work.multiply_adds), call.rows
    side = TARGET if work.target and call.target_width else ""
    width = call.target_width if side else call.width
    measure, units = (side + TOKENS, rows * width) if width else (ELEMENTS, call.elements)
    mask = work.mask
    if mask is not None:
        share = Fraction(mask.allowed, mask.of)
        keys = call.width if work.cross else width
        if not (width and keys and work.keys == keys and work.pairs % (rows * width * keys) == 0):
            return _Scale(measure, share * cost / units, measure, cost / units, False)
        each, full = cost / (rows * width * keys), CROSS if work.cross else side + FULL
        if mask.measure == FULL or (mask.measure and not work.cross):
            return _Scale(full if mask.measure == FULL else side + mask.measure, each, full, each)
        return _Scale(full, share * each, full, each, False)

    size = sum(weights[name].numel() for name in work.weights)
    routed = not work.weights.isdisjoint(routing.shares)
    once = work.data == 0 or (cost == rows * size and width and width > 1 and not routed)
    if once:
        measure, units = SEQUENCES, rows
    # A batch of small products, one or more for each token, grows with the tokens alone.
    batched = bool(width) and len(work.node.shape) == 3 and work.node.shape[0] % units == 0
    linear = work.data < 2 or batched or work.node.name == kernel_stubs.SCAN
    return _Scale(measure, cost / units, measure, cost / units, linear)


def _idle(weights: dict[str, nn.Parameter], survey: Survey, routing: Routing) -> list[str]:
    """The largest modules in which no matrix was used. An expert may just not have been chosen."""
    used = survey.touched | survey.looked_up | routing.shares.keys()
    used = used.union(*(work.weights for work in survey.works))
    busy = {name[: dot.start()] for name in used for dot in re.finditer(r"\.", name)}
    idle: dict[str, None] = {}
    for name, weight in weights.items():
        if name not in used and is_matrix(weight.shape):
            ends = (dot.start() for dot in re.finditer(r"\.|$", name))
            idle[next(name[:end] for end in ends if name[:end] not in busy)] = None
    return list(idle)

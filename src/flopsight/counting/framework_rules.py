"""Frameworks' own FLOP rules, to explain the figures that they print.

A rule is named `framework@date` for the day from which it held; the bare name is the newest rule
whose source was read. In the formulas, for each token:

    B  matmul weights that it visits in the layers, routers aside    R  the routers
    E  one vocabulary matrix          N  active parameters
    L, d  layers and width            A  6·H·(QK width + V width), summed over the layers
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from flopsight.core.errors import InputError, suggest
from flopsight.core.ledger import Rate
from flopsight.core.measures import CAUSAL, FULL, PADDED, TOKENS
from flopsight.core.model import AttentionCore, Lookup, Matmul, Model, Scan

Rule = list[Rate] | None

_SLOTS, _SQUARES = PADDED + TOKENS, PADDED + FULL


@dataclass
class _Sums:
    model: Model
    B: int = 0
    R: int = 0
    A: int = 0
    heads: int = 0
    qk_width: int = 0
    attention_weights: int = 0
    latent_norms: int = 0
    latent_moe_error: int = 0
    lookups: int = 0
    tied: bool = False
    scans: bool = False
    masks: Counter[str] = field(default_factory=Counter)

    @property
    def L(self) -> int:
        return self.model.layers

    @property
    def d(self) -> int:
        return self.model.hidden

    @property
    def E(self) -> int:
        return self.model.vocab * self.d

    @property
    def N(self) -> int:
        return self.model.active_params

    @property
    def no_lookup(self) -> int:
        """N without an input embedding that the head does not share."""
        return self.N - (0 if self.tied else self.E)

    @property
    def classic(self) -> bool:
        """Whether it is attention and MLPs alone, without MLA."""
        return not (self.scans or self.latent_norms)


def _sums(model: Model) -> _Sums:
    s = _Sums(model)
    for part, n in model.parts():
        if isinstance(part, Matmul):
            weights = n * part.multiply_adds
            s.tied |= part.tied
            s.R += weights * (part.group == "router")
            s.B += weights * (part.group in ("attention", "mlp", "experts", "mixer"))
            s.attention_weights += weights * (part.group == "attention")
            if part.group == "experts":
                # What charging a latent expert at the model's width would add.
                narrow = part.outputs if part.name.endswith("down_proj") else part.inputs
                s.latent_moe_error += weights // narrow * (s.d - narrow)
            s.latent_moe_error -= weights * part.name.endswith("latent_proj")
        elif isinstance(part, AttentionCore):
            s.heads += n * part.heads
            s.qk_width += n * part.heads * part.qk_dim
            s.masks[part.measure] += 6 * n * part.heads * (part.qk_dim + part.v_dim)
        s.lookups += n * part.params * isinstance(part, Lookup)
        s.latent_norms += n * part.params * (part.name == "attention.latent_norm")
        s.scans |= isinstance(part, Scan)
    s.A = sum(s.masks.values())
    return s


def _padded(weights: int, attention: int) -> list[Rate]:
    return [Rate(_SLOTS, 6 * weights), Rate(_SQUARES, attention)]


def _real(weights: int, attention: int) -> list[Rate]:
    return [Rate(TOKENS, 6 * weights), Rate(FULL, attention)]


def _window(mask: str) -> int | None:
    return int(mask.rpartition(".")[2]) if mask.startswith("pairs.window.") else None


def _megatron(s: _Sums, layout: Callable[[int, int], list[Rate]], extra: int = 0) -> Rule:
    return None if s.scans else layout(s.B + s.latent_norms + s.E + extra, s.A // 2)


def _maxtext(s: _Sums, corrected: bool) -> Rule:
    """Full layers cost s²/2 pairs. Windows cost s·w/2 before the correction, s·w - w²/2 after."""
    if s.scans:
        return None
    rates = [Rate(_SLOTS, 6 * (s.B + s.R + s.E))]
    for mask, a in s.masks.items():
        w = _window(mask)
        if mask == CAUSAL:
            rates.append(Rate(_SQUARES, a // 2))
        elif w is None:
            # Chunks, like whole sequences, lose half of the diagonal.
            rates += [Rate(PADDED + mask, a), Rate(_SLOTS, -a // 2)]
        elif corrected:
            rates.append(Rate(f"{PADDED}pairs.trapezoid.{w}", a // 2))
        else:
            rates.append(Rate(f"{PADDED}pairs.capped.{w}", a // 2))
    return rates


def _titan_windows(s: _Sums) -> Rule:
    def pairs(mask: str) -> str:
        return f"{PADDED}pairs.capped.{_window(mask)}" if _window(mask) else _SQUARES

    attention = [Rate(pairs(mask), a) for mask, a in s.masks.items()]
    return None if s.scans else [Rate(_SLOTS, 6 * s.no_lookup), *attention]


def _gpt(s: _Sums, passes: int) -> Rule:
    """The Megatron papers assume a 4d-wide, ungated MLP and full-width keys."""
    return _padded(4 * passes * s.L * s.d**2 + s.E, 4 * passes * s.L * s.d) if s.classic else None


_RULES: dict[str, Callable[[_Sums], Rule]] = {
    "megatron@2021-04-09": lambda s: _gpt(s, 4),
    "megatron@2022-05-10": lambda s: _gpt(s, 3),
    "megatron@2023-11-28": lambda s: (
        _padded(s.attention_weights + 8 * s.L * s.d**2 + s.E, s.A) if s.classic else None
    ),
    "megatron@2024-02-28": lambda s: _padded(s.B + s.E, s.A) if s.classic else None,
    "megatron@2025-03-06": lambda s: _megatron(s, _padded) if s.classic else None,
    "megatron@2025-04-03": lambda s: _megatron(s, _padded, s.latent_moe_error),
    "megatron@2026-02-03": lambda s: _megatron(s, _padded),
    "megatron@2026-05-21": lambda s: _megatron(s, _real),
    "torchtitan@2024-01-01": lambda s: _padded(s.N, 12 * s.L * s.d),
    "torchtitan@2024-05-01": lambda s: _padded(s.N - s.E, 12 * s.L * s.d),
    "torchtitan@2025-10-29": lambda s: _padded(s.N - s.E, s.A),
    "torchtitan@2026-05-08": lambda s: _padded(s.no_lookup, s.A),
    "torchtitan@2026-08-23": _titan_windows,
    "maxtext@2024-05-01": lambda s: None if s.scans else _padded(s.B + s.R + s.E, s.A),
    "maxtext@2025-07-22": lambda s: _maxtext(s, corrected=False),
    "maxtext@2026-04-11": lambda s: _maxtext(s, corrected=True),
    "verl@2025-01-01": lambda s: None if s.scans else _real(s.B + s.R + 2 * s.E, 12 * s.qk_width),
    "verl@2026-01-18": lambda s: None if s.scans else _real(s.B + s.R + 2 * s.E, s.A // 2),
    "nanogpt": lambda s: _padded(s.N - s.lookups + s.E * s.tied, s.A),
    "llm-foundry": lambda s: _padded(s.no_lookup, 12 * s.L * s.d),
    "hf-trainer": lambda s: [Rate(_SLOTS, 6 * (s.model.params - s.lookups))],
    "kaplan": lambda s: [Rate(TOKENS, 6 * s.B)],
    "chinchilla": lambda s: _real(s.B + 2 * s.E, s.A + 9 * s.heads),
}

NEWEST = {
    "megatron": "megatron@2026-05-21",
    "torchtitan": "torchtitan@2026-05-08",
    "maxtext": "maxtext@2026-04-11",
    "verl": "verl@2026-01-18",
}
_OTHER_NAMES = {"hf": "hf-trainer", "huggingface": "hf-trainer", "megatron-lm": "megatron"}
OWN = ("exact", "unmasked", "6nd", "palm")
UNDATED = (*NEWEST, *(name for name in _RULES if "@" not in name))


def formulas(model: Model, mtp: bool) -> dict[str, tuple[Rate, ...]]:
    """Every rule that is defined for this model."""
    s = _sums(model)
    if model.patch:
        return {}
    if model.has_decoder or not model.generates:
        return {"hf-trainer": tuple(_RULES["hf-trainer"](s) or ())}
    rules = {name: rule(s) for name, rule in _RULES.items()}
    if mtp:
        rules = _with_mtp(rules, model)
    rules |= {name: rules.get(dated) for name, dated in NEWEST.items()}
    return {name: tuple(rates) for name, rates in rules.items() if rates}


def _with_mtp(rules: dict[str, Rule], model: Model) -> dict[str, Rule]:
    """Megatron adds a layer, the joining projection and a head. MaxText adds the layer alone."""
    extra = _sums(replace(model, blocks=model.mtp[1:-1] * model.mtp_depth, vocab=0))
    joins = model.mtp_depth * (2 * model.hidden**2 + 3 * model.hidden + model.vocab * model.hidden)
    additions = {
        "megatron@2026-02-03": _megatron(extra, _padded, joins),
        "megatron@2026-05-21": _megatron(extra, _real, joins),
        "maxtext@2026-04-11": _maxtext(extra, corrected=True),
    }
    return {
        name: [*base, *more] for name, more in additions.items() if more and (base := rules[name])
    }


def convention_name(text: str) -> str:
    """The rule that a typed name means. `megatron@2024-06` is the one in force on that date."""
    name, at, date = text.strip().lower().partition("@")
    name = _OTHER_NAMES.get(name, name)
    known = (*OWN, *UNDATED)
    if name not in known:
        raise InputError(
            f"unknown convention {text!r}.{suggest(name, known)} Choose from {', '.join(known)}."
        )
    if not at:
        return name
    if name not in NEWEST or not re.fullmatch(r"\d{4}(-\d\d){0,2}", date):
        raise InputError(
            f"cannot read the convention {text!r}. A date goes with {', '.join(NEWEST)}, as in "
            "megatron@2024-06-01."
        )
    versions = dated_versions(name)
    held = [version for version in versions if version <= f"{name}@{date}-99"]
    return held[-1] if held else versions[0]


def dated_versions(name: str, among: Iterable[str] = _RULES) -> list[str]:
    return sorted(version for version in among if version.startswith(f"{name}@"))

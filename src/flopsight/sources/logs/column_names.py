"""Which of a table's columns is which, by the names that frameworks and people give them."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from flopsight.core.errors import InputError, choice, suggest
from flopsight.core.files import column_name

_PER_S = r"(per_)?(s|sec|second)"
_TOKENS = r"(tokens?|toks?)"
_DEVICE = r"(per_)?(gpu|device|chip)"
_TIME = r"((step|iter|iteration|batch)_(time|timing|duration)|time_per_(step|iter|iteration))"
_TIME = rf"({_TIME}|elapsed_time_per_iteration|end_to_end|dt)"


class Role(NamedTuple):
    column: str
    pattern: str
    scale: float = 1.0


# A name's last words must match. The first role that fits takes it.
ROLES = {
    "step": Role("step", r"^(\w+_)?global_step|^(train_|trainer_)?(steps?|iter|iteration)"),
    "timestamp": Role("at", r"^(timestamp|wall_time|date|datetime|date_time|time)(_utc)?"),
    "elapsed": Role(
        "clock",
        r"^((train_)?runtime|elapsed(_?time)?|relative_time(_process|_wall)?)(_s|_sec|_seconds)?",
    ),
    "step_time_ms": Role(
        "step_s", rf"{_TIME}(_in)?_(ms|msec|milliseconds)|ms_per_(step|iter)", 1e-3
    ),
    "step_time": Role("step_s", rf"{_TIME}((_in)?_(s|secs?|seconds))?|(s|sec|seconds)_per_step"),
    "mean_tokens_per_s": Role("mean_tokens_per_s", r"train_tokens_per_second"),
    "device_tokens_per_s": Role(
        "device_tokens_per_s",
        rf"{_TOKENS}_{_PER_S}_{_DEVICE}|{_DEVICE}_{_TOKENS}_{_PER_S}|{_TOKENS}_{_DEVICE}_{_PER_S}"
        r"|^throughput_[tw]ps|^tps|tgs",
    ),
    "tokens_per_s": Role("tokens_per_s", rf"{_TOKENS}_{_PER_S}"),
    "samples_per_s": Role("sequences_per_s", rf"(?<!device_)(samples|sequences)_{_PER_S}"),
    "tokens_seen": Role(
        "tokens_seen",
        r"tokens_(seen|consumed)|(consumed|total|cumulative|trained|total_num)_tokens",
    ),
    "samples_seen": Role("sequences_seen", r"samples_(seen|consumed)|consumed_(train_)?samples"),
    "tokens": Role("tokens", r"^(num_|batch_|step_)?tokens(_per_(step|iter|iteration|batch))?"),
    "global_batch": Role("sequences", r"global_batch(_size)?|gbs"),
    "seq_len": Role("seq_len", r"(seq|sequence)_(len|length)|seqlen"),
    "mfu": Role("mfu", r"mfu(_percent|_pct)?"),
    "tflops": Role("tflops", rf"tflop(s|_s)({_PER_S})?(_{_DEVICE})?|{_DEVICE}_tflops_{_PER_S}"),
}
_NOT_TRAINING = re.compile(r"(^|_)(eval|val|valid|validation|test|data|loader|dataloader)(_|$)")
_SUMMARY = re.compile(r"__(MIN|MAX)$", re.IGNORECASE)
_PATTERNS = {role: re.compile(rf"(?:^|(?<=_))(?:{each.pattern})$") for role, each in ROLES.items()}


def parse(given: str | Sequence[str] | Mapping[str, str] | None) -> dict[str, str]:
    """`--columns`: each role with its column's name."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        words = [given] if isinstance(given, str) else given or []
        parts = [part for word in words for part in re.split(r",\s*(?=[\w-]+=)", word)]
        if wrong := [part for part in parts if "=" not in part]:
            raise InputError(f"--columns has {wrong[0]!r}. Write ROLE=NAME, as in step_time=Value.")
        pairs = [(role, name) for role, _, name in (part.partition("=") for part in parts)]
    roles = list(ROLES)
    return {choice(role.replace("-", "_"), roles, "a role in --columns"): n for role, n in pairs}


def is_trackers(name: str) -> bool:
    return name.rpartition(" - ")[2] in ("_step", "Step")


def _role(name: str) -> str | None:
    """Weights & Biases puts the run's name before each metric's."""
    words = column_name(name.rpartition(" - ")[2])
    if (
        _SUMMARY.search(name)
        or _NOT_TRAINING.search(words)
        or words.endswith("train_samples_per_second")
    ):
        return None
    return next((role for role, pattern in _PATTERNS.items() if pattern.search(words)), None)


def knows(names: Sequence[str], given: Mapping[str, str]) -> int:
    """How many roles these names fill."""
    typed = {column_name(name): role for role, name in given.items()}
    names = [name for name in names if len(name) < 300]
    return len({typed.get(column_name(name)) or _role(name) for name in names} - {None})


def assign(names: Sequence[str], given: Mapping[str, str], source: str) -> dict[str, str]:
    """Each role that the table fills, with its column's name."""
    found = {}
    for role, typed in given.items():
        alike = [name for name in names if column_name(name) == column_name(typed)]
        if not alike:
            listed = ", ".join(map(repr, names[:12]))
            raise InputError(
                f"{source} has no column {typed!r}.{suggest(typed, names)} It has {listed}."
            )
        found[role] = typed if typed in alike else alike[0]
    taken = {ROLES[role].column for role in found}
    runs = {name.rpartition(" - ")[0] for name in found.values()} - {""}
    candidates: dict[str, list[str]] = {}
    for name in names:
        own = not runs or name.rpartition(" - ")[0] in ("", *runs)
        known = _role(name) if own and len(name) < 300 and name not in found.values() else None
        if known and ROLES[known].column not in taken:
            candidates.setdefault(known, []).append(name)
    for role, alike in candidates.items():
        if len({name.rpartition(" - ")[0] for name in alike} - {""}) > 1 and role != "step":
            raise InputError(
                f"{source} holds several runs. Choose one, as in --columns '{role}={alike[0]}'."
            )
        # A tracker's own `_step` counts its calls, and not the steps of training.
        found[role] = min(alike, key=lambda name: ("global" not in name.lower(), is_trackers(name)))
    return found

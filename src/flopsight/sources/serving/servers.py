"""The metrics of vLLM, SGLang and llama.cpp, and what happened between two readings of them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from flopsight.core.errors import InputError
from flopsight.core.record import USUAL_CONTEXT, Served

Labels = tuple[tuple[str, str], ...]
Series = dict[Labels, float]

# Each figure's metrics, the best first. `name:value` is the series with that source or mode.
_FIGURES = {
    "vllm": {
        "computed": "prompt_tokens_by_source_total:local_compute",
        "asked": "prompt_tokens_total",
        "cached": "prompt_tokens_cached_total prefix_cache_hits_total gpu_prefix_cache_hits_total",
        "prompts": "time_to_first_token_seconds_count",
        "generated": "generation_tokens_total",
        "passes": "iteration_tokens_total_count",
        "running": "num_requests_running",
        "waiting": "num_requests_waiting",
        "ended": "request_prompt_tokens_count",
        "ended_prompts": "request_prompt_tokens_sum",
        "ended_outputs": "request_generation_tokens_sum",
    },
    "sglang": {
        "computed": "realtime_tokens_total:prefill_compute",
        "asked": "prompt_tokens_total",
        "cached": "realtime_tokens_total:prefill_cache cached_tokens_total",
        "prompts": "time_to_first_token_seconds_count",
        "decoded": "realtime_tokens_total:decode",
        "generated": "generation_tokens_total",
        "running": "num_running_reqs",
        "waiting": "num_queue_reqs",
        "lengths": "decode_sum_seq_lens",
        "ended": "num_requests_total",
        "ended_prompts": "prompt_tokens_total",
        "ended_outputs": "generation_tokens_total",
    },
    "llamacpp": {
        "computed": "prompt_tokens_total",
        "generated": "tokens_predicted_total",
        "passes": "n_decode_total",
        "slots": "n_busy_slots_per_decode",
        "running": "requests_processing",
        "waiting": "requests_deferred",
        "longest": "n_tokens_max",
    },
}
_COUNTERS = ("computed", "asked", "cached", "prompts", "decoded", "generated", "passes")
# Ranks of one engine repeat its tokens.
_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank", "source", "mode")


class Reading(NamedTuple):
    engine: str
    model: str | None
    figures: Mapping[str, Series]

    def series(self, name: str) -> Series:
        return self.figures.get(name, {})

    def total(self, name: str) -> float:
        return sum(self.series(name).values())

    @property
    def engines(self) -> int:
        return len(self.figures.get("running", ())) or 1

    @property
    def lumpy(self) -> bool:
        """Whether tokens are counted only as their requests end."""
        live = "decoded" in self.figures or "slots" in self.figures
        return self.engine != "vllm" and not live

    @property
    def sees_the_cache(self) -> bool:
        return "computed" in self.figures or "cached" in self.figures


def read(text: str, where: str, only: str | None = None) -> Reading:
    """`only` is the name of the one model to read, of several."""
    found: dict[tuple[str, str], Series] = defaultdict(dict)
    models: dict[str, None] = {}
    lines = (line for line in text.splitlines() if line.startswith(tuple(_FIGURES)))
    try:
        families = text_string_to_metric_families(
            "\n".join(x for x in lines if "_bucket{" not in x)
        )
        samples = [sample for family in families for sample in family.samples]
    except (ValueError, IndexError):
        raise InputError(f"{where} gives metrics that cannot be read. Check the address.") from None
    for name, labels, value, *_ in samples:
        engine = next(each for each in _FIGURES if name.startswith(each))
        models |= dict.fromkeys(filter(None, [labels.get("model_name")]))
        if not (isfinite(value) and value >= 0) or (
            only and labels.get("model_name", only) != only
        ):
            continue
        kind = labels.get("source") or labels.get("mode")
        series = found[engine, name[len(engine) + 1 :] + (f":{kind}" if kind else "")]
        key = tuple(sorted(item for item in labels.items() if item[0] not in _RANKS))
        series[key] = max(value, series.get(key, 0))
    if (only and models and only not in models) or (len(models) > 1 and not only):
        names = ", ".join(name[:80] for name in list(models)[:8])
        raise InputError(f"{where} serves {names}. Give one of those to --served-name.")
    if not found:
        raise InputError(
            f"{where} has no metrics of vLLM, SGLang or llama.cpp. SGLang needs --enable-metrics, "
            "and llama.cpp --metrics."
        )
    engine, figures = next(iter(found))[0], {}
    for figure, names in _FIGURES[engine].items():
        if known := [found[engine, name] for name in names.split() if (engine, name) in found]:
            figures[figure] = _without_parts(known[0])
    return Reading(engine, only or next(iter(models), None), figures)


def _without_parts(series: Series) -> Series:
    """SGLang may give a total, and its parts by priority beside it."""
    return {key: n for key, n in series.items() if ("priority", "") in key} or series


@dataclass
class Differ:
    """`owed` are cache hits that were counted before the prompts that they belong to."""

    last: Reading
    owed: float = 0.0
    restarts: int = 0

    def __post_init__(self) -> None:
        self._first = self.last

    def since(self, now: Reading, end_s: float, seconds: float) -> Served | None:
        """None if a series came or went, since what it did in between is not known."""
        before, self.last = self.last, now
        if any(now.series(name).keys() != before.series(name).keys() for name in _COUNTERS):
            return None
        fell = {
            key
            for name in _COUNTERS
            for key, value in now.series(name).items()
            if value < before.series(name)[key]
        }
        if fell:
            self.restarts, self._first = self.restarts + 1, now

        def gain(name: str) -> float:
            old = before.series(name)
            return sum(n - old[key] * (key not in fell) for key, n in now.series(name).items())

        computed, cached = gain("computed"), gain("cached")
        if "computed" not in now.figures:
            balance = gain("asked") - cached - self.owed
            computed, self.owed = max(0.0, balance), max(0.0, -balance)
        elif "cached" not in now.figures and now.engine == "vllm":
            cached = max(0.0, gain("asked") - computed)
        prompts = gain("prompts") if "prompts" in now.figures else None
        ends = before.total("running"), now.total("running")
        running = sum(ends) / (sum(map(bool, ends)) or 1)
        busy = max(sum(map(bool, each.series("running").values())) for each in (before, now))
        if "slots" in now.figures:
            decoded = _slot_passes(now, None if fell else before, running)
        elif "decoded" in now.figures:
            decoded = gain("decoded")
        else:
            # A request's first token comes from its prefill.
            decoded = max(0.0, gain("generated") - (prompts or 0) * (not now.lumpy))
        context, guessed = _context(now if ends[1] else before, self._first)
        return Served(
            end_s=round(end_s, 6),
            seconds=round(seconds, 6),
            prompt_tokens=computed,
            cached_tokens=cached,
            prompts=prompts,
            decoded_tokens=round(decoded, 2),
            passes=gain("passes") if "passes" in now.figures else None,
            running=running,
            busy_engines=busy or None,
            waiting=now.total("waiting") if "waiting" in now.figures else None,
            loaded=all(ends) and not fell,
            context=context,
            guessed=guessed,
        )


def _slot_passes(now: Reading, before: Reading | None, running: float) -> float:
    """llama.cpp counts a request's tokens at its end, and its busy slots in every pass.

    Their mean has six digits, which in an old server no longer show one poll's passes.
    """
    passes, slots = now.total("passes"), now.total("slots")
    old_passes, old_slots = (before.total("passes"), before.total("slots")) if before else (0, 0)
    if passes * 1e-5 > 0.02 * (passes - old_passes):
        return (passes - old_passes) * max(1, running)
    return max(passes - old_passes, passes * slots - old_passes * old_slots)


def _context(reading: Reading, first: Reading) -> tuple[float | None, bool]:
    """The mean length of the sequences in decode, and whether that is a guess.

    A guess is from the requests that ended since `first`, or else from all that ever did.
    """
    total = reading.total
    if total("lengths") and total("running"):
        return total("lengths") / total("running"), False
    lately = total("ended") > first.total("ended")
    ended, prompts, outputs = (
        total(name) - first.total(name) * lately
        for name in ("ended", "ended_prompts", "ended_outputs")
    )
    if ended and prompts > 0:
        return (prompts + outputs / 2) / ended, True
    return min(total("longest"), USUAL_CONTEXT) or None, True

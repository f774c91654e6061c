"""The FLOPs and bytes of one stretch of inference."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from flopsight.core.footprint import Bytes, Storage
from flopsight.core.ledger import Ledger
from flopsight.core.measures import TOKENS, Span, tally
from flopsight.core.record import USUAL_CONTEXT, Served, Serving


@dataclass
class InferenceWork:
    """Of all devices. `flops` are by convention."""

    tokens: float = 0
    passes: float = 0
    seconds: float = 0
    bytes: float = 0
    flops: dict[str, float] = field(default_factory=dict)


def added(works: Iterable[InferenceWork]) -> InferenceWork:
    whole = InferenceWork()
    for work in works:
        whole.tokens, whole.passes = whole.tokens + work.tokens, whole.passes + work.passes
        whole.seconds, whole.bytes = whole.seconds + work.seconds, whole.bytes + work.bytes
        for name, flops in work.flops.items():
            whole.flops[name] = whole.flops.get(name, 0) + flops
    return whole


def context_of(basis: Serving, line: Served) -> float:
    return basis.context or line.context or USUAL_CONTEXT


def _spans(basis: Serving, line: Served) -> tuple[dict[Span, float], dict[Span, float]]:
    """Of prefill and of decode. A run of decoded tokens sees the same keys as one span would."""
    if line.sequences:
        prompts, decoded = Counter[Span](), Counter[Span]()
        for new, past, made, source, times in line.sequences:
            prompts[Span(source, 0, new) if source else Span(new, past)] += times
            decoded[Span(made, past + new, source)] += times * bool(made)
        return dict(prompts), dict(+decoded)
    context, asked = context_of(basis, line), line.prompt_tokens + line.cached_tokens
    # A prompt's tokens and its count may fall in different stretches.
    length = min(asked / line.prompts, 4 * context) if line.prompts else context
    new = max(1, round(length * line.prompt_tokens / (asked or 1)))
    prompt = Span(new, max(0, round(length) - new))
    return {prompt: line.prompt_tokens / new}, {
        Span(1, max(0, round(context) - 1)): line.decoded_tokens
    }


def _counted(basis: Serving, ledger: Ledger | None, spans: dict[Span, float]) -> InferenceWork:
    work = InferenceWork()
    for span, times in spans.items() if ledger and ledger.footprint else ():
        assert ledger and ledger.footprint
        counts = tally({TOKENS, *ledger.measures()}, {span: 1}, {span: 1})
        for name in ledger.conventions():
            work.flops[name] = work.flops.get(name, 0) + (ledger.flops(name, counts) or 0) * times
        own = Bytes(ledger.footprint, basis.storage or Storage(), basis.tp)
        work.bytes += own.cache_moved(span, ledger.phase == "decode") * times * basis.tp
    return work


def _weights(basis: Serving, ledger: Ledger | None, tokens: float, passes: float) -> float:
    if not (ledger and ledger.footprint and tokens and passes):
        return 0
    own = Bytes(ledger.footprint, basis.storage or Storage(), basis.tp)
    return own.weights_read(max(1, tokens / passes)) * passes * basis.tp


def phases(basis: Serving, line: Served) -> tuple[InferenceWork, InferenceWork]:
    """Prefill and decode. A server's prompts ride along in its decode passes, where it has any."""
    prompts, decoded = _spans(basis, line)
    prefill, decode = (
        _counted(basis, basis.prefill, prompts),
        _counted(basis, basis.decode, decoded),
    )
    prefill.tokens, decode.tokens = line.prompt_tokens, line.decoded_tokens
    passes = line.passes or line.decoded_tokens / max(
        1, line.running / (line.busy_engines or basis.engines)
    )
    if line.prefill_s is not None:
        prefill.seconds, decode.seconds = line.prefill_s, line.seconds - line.prefill_s
        prefill.passes, decode.passes = line.prefill_passes, passes - line.prefill_passes
    elif decode.tokens:
        decode.passes = min(passes, decode.tokens)
        prefill.passes = passes - decode.passes
    else:
        prefill.passes = passes or sum(prompts.values())
    riding = prefill.tokens * (line.prefill_s is None and not prefill.passes)
    prefill.bytes += _weights(basis, basis.prefill, prefill.tokens, prefill.passes)
    decode.bytes += _weights(basis, basis.decode, decode.tokens + riding, decode.passes)
    return prefill, decode

"""nanoGPT, whose time is that of the last step, and modded-nanogpt, whose time is a total."""

from contextlib import suppress
from itertools import product

from flopsight.core.errors import InputError
from flopsight.core.model import Model
from flopsight.counting.config import MAX_LAYERS
from flopsight.counting.shapes import from_shapes
from flopsight.sources.logs.header import Header
from flopsight.sources.logs.lines import NUMBER, STAMP, Field, Format
from flopsight.sources.logs.log import Facts

PEAK = 312e12
_TOKENS = "tokens per iteration will be: "
# Layers, heads and width of the GPT-2 models. The first is the script's default.
_GPT2 = ((12, 12, 768), (24, 16, 1024), (36, 20, 1280), (48, 25, 1600))
_ROUNDING = 5000


def describe(header: Header) -> Facts:
    millions = header.number(rf"number of parameters: {NUMBER}M")
    tokens = header.count(_TOKENS + r"([\d,]+)")
    seq_len = header.size("block_size") or (1024 if tokens else None)
    return Facts(
        model=_model(header, millions * 1e6, seq_len) if millions and seq_len else None,
        params=round(millions * 1e6) if millions else None,
        # Every rank prints this line, unless a fork or a launcher lets only the first.
        devices=ranks if (ranks := header.text.count(_TOKENS)) > 1 else None,
        dtype={"float16": "fp16", "float32": "tf32"}.get(header.value("dtype") or ""),
        seq_len=seq_len,
        tokens=tokens,
        micro_batch=header.size("batch_size"),
        peak=PEAK,
    )


def _model(header: Header, params: float, seq_len: int) -> Model | None:
    """Only overrides are printed. The shape is the one that gives the printed size, which leaves
    out the positions."""
    sizes = [header.size(key) for key in ("n_layer", "n_head", "n_embd")]
    shapes = [[own or usual for own, usual in zip(sizes, each, strict=True)] for each in _GPT2]
    vocabs = [vocab] if (vocab := header.size("vocab_size")) else [50304, 50257]
    for (depth, heads, hidden), vocab, bias in product(shapes, vocabs, (False, True)):
        with suppress(InputError):
            model = from_shapes(
                depth=min(depth, MAX_LAYERS),
                hidden=hidden,
                heads=heads,
                ffn=4 * hidden,
                vocab=vocab,
                gated=False,
                tied=True,
                positions=seq_len,
                bias=bias,
            )
            if abs(model.params - seq_len * hidden - params) <= _ROUNDING:
                return model
    return None


STEPS = Format(
    name="nanoGPT",
    rule="nanogpt",
    needle=", time ",
    fields=(
        Field("step", r"iter (\d{1,15}): loss"),
        Field("step_s", r", time ([\d.]{1,20})ms", 1e-3),
        Field("mfu", r"mfu (-?[\d.]{1,20})%", 0.01),
        STAMP,
    ),
    requires=("step", "step_s"),
    describe=describe,
    starts=(_TOKENS,),
    evaluates=("val loss ",),
    saves=("saving checkpoint to",),
)
MODDED = Format(
    name="modded-nanogpt",
    needle="ms step_avg:",
    fields=(
        Field("step", r"step:(\d{1,15})/\d{1,15} train_"),
        Field("elapsed", r"train_time:(\d{1,15})ms", 1e-3),
    ),
    requires=("step", "elapsed"),
    describe=lambda header: Facts(),
    warm_up=12,
)

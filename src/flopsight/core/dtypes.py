"""The precisions that a peak can be quoted for."""

from flopsight.core.errors import InputError

BITS = {"fp64": 64, "fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "int8": 8, "fp4": 4}

_SPELLINGS = {
    "float64": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "mxfp8": "fp8",
    "mxfp4": "fp4",
    "nvfp4": "fp4",
}


def known_dtype(name: object) -> str | None:
    """Our name for a dtype as torch, numpy or a person spells it."""
    text = str(name).strip().lower().removeprefix("torch.")
    if text.startswith(("float8", "float4")):
        return f"fp{text[5]}"
    return text if text in BITS else _SPELLINGS.get(text)


def dtype_name(name: object) -> str:
    """Like `known_dtype`, but refuses what it does not know."""
    dtype = known_dtype(name)
    if dtype is None:
        raise InputError(f"unknown dtype {str(name)!r}. Choose from {', '.join(BITS)}.")
    return dtype

"""The dtype in which a matmul, convolution or attention kernel multiplies, by its name.

That is the dtype of its operands, and of the wider one where they differ. Names hold the types of
the result and the accumulator too, so each library's grammar is read in its own way.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from flopsight.core.dtypes import BITS
from flopsight.core.kernel_symbols import parse_kernel_name

# `f8` and `f4` are dtypes only as words or beside others, and not in `buf4` or in a hash.
_BEFORE = r"(?:(?<![a-z\d])|(?<=f16|f32)|(?<=f8|f6|f4|mx|nv|[_\d]x))"
_AFTER = r"(?=$|[^a-z\d]|b?f(?:4|6|8|16|32)|x[a-z]|i4)"
# Each dtype as it is spelled within a function's name, in lower case, and as a C++ type.
_IN_A_NAME = re.compile(
    r"(?P<bf16>bf16|bfloat16|ushort)|(?P<tf32>[tx]f32)|(?P<fp16>fp?16|float16|(?<=_)half(?=_))"
    rf"|(?P<fp8>e4m3|e5m2|fp8(?!\d)|float8|{_BEFORE}b?f8{_AFTER})"
    rf"|(?P<fp4>e2m1|fp4(?!\d|x\d)|{_BEFORE}f4{_AFTER})"
    r"|(?P<int8>int8|(?<![a-z\d])[is]8(?!\d|x))|(?P<fp32>fp?32|(?<=_)float(?=_))"
    r"|(?P<fp64>fp?64|(?<=_)double(?=_))"
)
_AS_A_TYPE = re.compile(
    r"\b(?:(?P<bf16>\w*bfloat16(_t)?|BFloat16|unsigned short)|(?P<tf32>tfloat32_t)"
    r"|(?P<fp16>(__)?half(_t)?|Half|_Float16)|(?P<fp4>(float|__nv_fp4)_e2m1\w*)"
    r"|(?P<fp8>(float|Float8|__nv_fp8|__hip_fp8)_e[45]m[32]\w*|b?f8_(\w+_)?t)"
    r"|(?P<int8>signed char|int8_t)|(?P<fp32>float)|(?P<fp64>double))\b"
)
# The letter before "gemm" in BLAS, and the letters of cuBLAS's nvjet kernels.
_BLAS_LETTERS = {"h": "fp16", "s": "fp32", "d": "fp64", "c": "fp32", "z": "fp64", "i": "int8"}
_NVJET_LETTERS = {"t": "bf16", "h": "fp16", "q": "fp8", "r": "fp8", "o": "fp4", "d": "fp64"}
_TENSILE_CODES = {
    **dict.fromkeys(("F8", "B8"), "fp8"),
    **dict.fromkeys(("I8", "4xi8"), "int8"),
    "F4": "fp4",
    "S_MX": "tf32",
    **{"B": "bf16", "H": "fp16", "S": "fp32", "D": "fp64"},
}
_TENSILE = re.compile(rf"Cijk_A[a-z]+_B[a-z]+_({'|'.join(_TENSILE_CODES)})\w*?(_HHS|_BBS|$)")
# cuBLAS and CUTLASS 2 name the accumulator, the instruction's shape, and then the operands.
_INSTRUCTION = re.compile(
    r"(?<![a-z\d])([hsdi])(884|1688|16816|161616|8816|16832|16864)(\w*)|tensorop_s\d+x\d+x\d+(\w*)"
)
# CUTLASS 3 names its instruction among the template arguments, with the accumulator first.
_MMA_ATOM = re.compile(r"\d+x\d+x\d+_[FS](?:16|32|64)(\w+)|SM1\d\d_MMA_(?:MX)?(F8|F4|TF32|S8)")
# These widen their weights to the activations' 16 bits before they multiply.
_WEIGHT_ONLY = re.compile(r"marlin|machete|w\da16|wna16|a16w|int[48]pack|dequant|gptq|awq|woq")
# Their template arguments begin with an operand's type.
_OPERANDS_FIRST = re.compile(r"cutlass|\bck\b|ck_tile|flash|fmha|att(entio)?n|prefill|decode")
# They are templates on the operands' type, so `float` alone is no accumulator's.
_MAY_BE_FP32 = re.compile(r"gem[mv]|grad|conv|dot_kernel")


@lru_cache(maxsize=2**14)
def kernel_dtype(name: str) -> str | None:
    """One of the dtypes of `core.dtypes.BITS`, or None where the name does not say."""
    namespaces, function, arguments = parse_kernel_name(name)
    for pattern, read in _GRAMMARS:
        if match := pattern.search(function):
            return read(match)
    path = "::".join((*namespaces, function)).lower()
    if _WEIGHT_ONLY.search(path):
        dtypes = [*_dtypes(_AS_A_TYPE, arguments), *_named(function)]
        return next((dtype for dtype in dtypes if BITS[dtype] == 16), None)
    dtype = _of_function(function.lower()) or _of_template(path, arguments)
    return dtype or _of_function(path) or _of_blas(path)


def _dtypes(spellings: re.Pattern[str], text: str) -> list[str]:
    return [str(match.lastgroup) for match in spellings.finditer(text)]


def _named(text: str) -> list[str]:
    """The dtypes that a name spells, in order, without those of block scales."""
    return _dtypes(_IN_A_NAME, re.sub("ue4m3|ue8m0", "", text.lower()))


def _widest(dtypes: Iterable[str]) -> str | None:
    return max(dtypes, key=BITS.__getitem__, default=None)


def _first(dtypes: list[str]) -> str | None:
    """The first dtype. TF32 is stored as fp32, so it decides wherever it stands."""
    return "tf32" if "tf32" in dtypes else next(iter(dtypes), None)


def _of_nvjet(match: re.Match[str]) -> str | None:
    """Three letters are the operands, the accumulator and the result. Five name each operand."""
    if "tf32" in match.string:
        return "tf32"
    operands = match[1][: 2 if len(match[1]) == 5 else 1]
    return _widest(_NVJET_LETTERS[letter] for letter in operands if letter in _NVJET_LETTERS)


def _of_tensile(match: re.Match[str]) -> str:
    """A second code, as in `F8H_HHS`, is what the operands are converted to."""
    return _TENSILE_CODES[match[2][1:2] or match[1]]


def _of_instruction(match: re.Match[str]) -> str | None:
    accumulator, shape = match[1] or "s", match[2]
    if accumulator != "s":
        return _BLAS_LETTERS[accumulator]
    operands = _named(match[3] or match[4] or "")[: 1 if shape else 2]
    if operands:
        # Tensor cores take fp32 operands as TF32.
        return "tf32" if "fp32" in operands or "tf32" in operands else _widest(operands)
    return {"884": "fp16", "1688": "tf32"}.get(shape)


def _of_operands(match: re.Match[str]) -> str | None:
    return _widest(_named(match[1]))


_GRAMMARS: tuple[tuple[re.Pattern[str], Callable[[re.Match[str]], str | None]], ...] = (
    # Inductor's names list the operators around the kernel, and cuDNN says f16 for bf16 too.
    (re.compile(r"^triton_|^cudnn_generated\w*_f16_"), lambda _: None),
    (re.compile(r"^nvjet_(?:sm\d+[a-z]?_)?([a-z]{3,5})_"), _of_nvjet),
    (_TENSILE, _of_tensile),
    (_INSTRUCTION, _of_instruction),
    # TensorRT-LLM and triton_kernels put the result's type first.
    (re.compile(r"^(?:bmm|gemm)_[A-Z][^_]+_([A-Z][^_]+)_(?:cast\w+_)?[FI]"), _of_operands),
    (re.compile(r"matmul(?:_ogs)?_[NT]{3}_[^_x]+x([^_]+)"), _of_operands),
    # So does aiter's assembly, as in `fmoe_bf16_pertokenFp8`.
    (re.compile(r"^fmoe_\w*?_(?:per|block)\w*?((?:Fp|Int|fp)[48])"), _of_operands),
    (re.compile(r"a4w4|w4a4|afp4wfp4"), lambda _: "fp4"),
    # SageAttention's two matmuls differ, unless both have 8 bits.
    (re.compile(r"qk_int\d?_sv_(f8)?"), lambda match: "int8" if match[1] else None),
)


def _of_function(function: str) -> str | None:
    """Other libraries name the operands first. MXFP4 alone may be the weights' type only."""
    return _first(_named(re.sub("(mx|w)fp4", "", function)))


def _of_template(path: str, arguments: str) -> str | None:
    if atom := _MMA_ATOM.search(arguments):
        return _first(_named(atom[1] or atom[2]))
    if operand := re.search(r"cublasGemvTensor\w*<([^<>]+)", arguments):
        return _first(_dtypes(_AS_A_TYPE, operand[1]))
    dtypes = _dtypes(_AS_A_TYPE, arguments)
    narrow = [dtype for dtype in dtypes if dtype not in ("fp32", "fp64")]
    if narrow:
        is_clear = len(set(narrow)) == 1 or _OPERANDS_FIRST.search(path)
        return _first(narrow) if is_clear else None
    if not _MAY_BE_FP32.search(path):
        return None
    return "tf32" if dtypes[:1] == ["fp32"] and "TensorOp" in arguments else _first(dtypes)


def _of_blas(path: str) -> str | None:
    match = re.search(r"(?<![a-z])([hsdcz])(gemm|gemv|cudnn)", path)
    return _BLAS_LETTERS[match[1]] if match else None

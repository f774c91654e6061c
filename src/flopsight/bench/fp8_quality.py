"""What FP8 weights and activations cost a real model in perplexity, on the user's text."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from flopsight.bench.device import BenchRig, is_out_of_memory
from flopsight.core.dtypes import known_dtype
from flopsight.core.errors import InputError, describe_error
from flopsight.counting.tracer.build import dtype_keyword, quiet
from flopsight.reports.results.inference import Fp8Accuracy, LayerError

_CONTEXT_TOKENS = 512
_FEWEST_TOKENS = 32
_MOST_CHARACTERS_IN_A_TOKEN = 40
_WORST_LAYERS = 5
_Z_95 = 1.96


def quantise(
    x: torch.Tensor, dtype: torch.dtype, by_row: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values and their scale, which maps the largest of a row or of all to the dtype's."""
    x = x.float()
    dtype_max = torch.finfo(dtype).max
    largest = x.abs().amax(1, keepdim=True) if by_row else x.abs().amax()
    scale = largest.clamp(min=1e-12) / dtype_max
    return (x / scale).clamp(-dtype_max, dtype_max).to(dtype), scale


def fp8_matmul(
    x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype, by_row: bool, native: bool
) -> torch.Tensor:
    """x times the transposed weight. Emulation rounds the same values, and sums them in fp32."""
    a, a_scale = quantise(x.contiguous(), dtype, by_row)
    b, b_scale = quantise(weight.contiguous(), dtype, by_row)
    if native:
        return torch._scaled_mm(a, b.t(), a_scale, b_scale.t(), out_dtype=torch.bfloat16)
    return (a.float() * a_scale) @ (b.float() * b_scale).t()


class _Fp8Hooks:
    """Hooks that run every linear layer but the head in FP8 too.

    While `active`, the FP8 result replaces the layer's own. Otherwise only its error is recorded.
    `coverage` is the hooked layers' share of the weight matrices outside the embeddings and head.
    """

    def __init__(self, model: Any, rig: BenchRig, by_row: bool) -> None:
        self.active = False
        self._by_row = by_row
        self._dtype = rig.type_of("fp8")
        self._native = not rig.lacks("fp8")
        self.emulated = not self._native
        self._squared_errors: dict[str, float] = defaultdict(float)
        self._squared_outputs: dict[str, float] = defaultdict(float)
        ends = (model.get_output_embeddings(), model.get_input_embeddings())
        hooked_params = 0
        for name, layer in model.named_modules():
            if (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D") and layer not in ends:
                layer.register_forward_hook(partial(self._hook, name))
                hooked_params += layer.weight.numel()
        tables = {id(m.weight) for m in model.modules() if m in ends or isinstance(m, nn.Embedding)}
        matrices = (w.numel() for w in model.parameters() if w.ndim > 1 and id(w) not in tables)
        self.coverage = hooked_params / (sum(matrices) or 1)

    def worst_layers(self) -> tuple[LayerError, ...]:
        errors = (
            LayerError(name=name, error=math.sqrt(squares / (self._squared_outputs[name] or 1)))
            for name, squares in self._squared_errors.items()
        )
        return tuple(sorted(errors, key=lambda layer: -layer.error)[:_WORST_LAYERS])

    def _hook(self, name: str, layer: Any, args: Any, output: torch.Tensor) -> torch.Tensor | None:
        if not output.numel():
            return None
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
        fp8 = self._matmul(args[0].reshape(-1, weight.shape[1]), weight).view(output.shape)
        fp8 = (fp8 if layer.bias is None else fp8 + layer.bias).to(output.dtype)
        if self.active:
            return fp8
        self._squared_errors[name] += float((fp8.float() - output.float()).square().sum())
        self._squared_outputs[name] += float(output.float().square().sum())
        return None

    def _matmul(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if self._native:
            try:
                return fp8_matmul(x, weight, self._dtype, self._by_row, native=True)
            except RuntimeError:
                self.emulated = True
        return fp8_matmul(x, weight, self._dtype, self._by_row, native=False)


def _load(name: str, device: torch.device) -> tuple[Any, Any]:
    """A causal language model and its tokenizer."""
    import transformers

    had_progress_bar = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{name} is quantised already. Give the model that it was made from.")
        is_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_encoder = is_masked_lm and not getattr(config, "is_decoder", False)
        if is_encoder or getattr(config, "is_encoder_decoder", False):
            raise InputError(f"{name} is not a causal language model, so it has no perplexity.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, trust_remote_code=False, **dtype_keyword("auto")
        )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"--eval needs the weights of {name}, which did not load ({describe_error(error)}). "
            "Give --model as a Hub id with its owner, or as a folder."
        ) from None
    finally:
        if had_progress_bar:
            transformers.logging.enable_progress_bar()
    return model.to(device).eval(), tokenizer


def evaluate(
    name: str, text: str, most_tokens: int, recipe: str, rig: BenchRig, tell: Callable[[str], None]
) -> Fp8Accuracy:
    """Score the text's first `most_tokens` with and without FP8. `tell` shows a status line."""
    try:
        with quiet(), torch.inference_mode():
            tell(f"loading {name}")
            model, tokenizer = _load(name, rig.device)
            rows = _token_rows(model, tokenizer, text, most_tokens, tell)
            return _compare(model, rows, recipe, rig)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"{name} does not fit on {rig.name}. Evaluate a smaller one.") from None


def _token_rows(
    model: Any, tokenizer: Any, text: str, most_tokens: int, tell: Callable[[str], None]
) -> Iterator[list[int]]:
    """The text's token ids, in rows that fit the model's context."""
    text = text[: most_tokens * _MOST_CHARACTERS_IN_A_TOKEN]
    ids = tokenizer(text, add_special_tokens=False)["input_ids"][:most_tokens]
    if len(ids) < _FEWEST_TOKENS:
        raise InputError(f"the text has {len(ids)} tokens. Give {_FEWEST_TOKENS} or more.")
    # Some models go astray without the BOS token that their tokenizer puts first.
    bos = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    context = getattr(model.config, "max_position_embeddings", None) or _CONTEXT_TOKENS
    width = min(_CONTEXT_TOKENS, context) - len(bos)
    for start in range(0, len(ids) - 1, width):
        tell(f"token {start:,} of {len(ids):,}")
        yield [*bos, *ids[start : start + width]]


def _compare(model: Any, rows: Iterator[list[int]], recipe: str, rig: BenchRig) -> Fp8Accuracy:
    hooks = _Fp8Hooks(model, rig, by_row=recipe == "rowwise")
    losses: dict[bool, list[torch.Tensor]] = {False: [], True: []}
    agreements = 0
    for ids in rows:
        row = torch.tensor(ids, device=rig.device)
        top_tokens = []
        for in_fp8 in (False, True):
            hooks.active = in_fp8
            logits = model(input_ids=row[None], use_cache=False).logits[0, :-1].float()
            loss = nn.functional.cross_entropy(logits, row[1:], reduction="none")
            losses[in_fp8].append(loss.cpu().double())
            top_tokens.append(logits.argmax(1))
        agreements += int((top_tokens[0] == top_tokens[1]).sum())
    baseline, fp8 = torch.cat(losses[False]), torch.cat(losses[True])
    if not (baseline.isfinite().all() and fp8.isfinite().all()):
        raise InputError("the model's logits are not finite on this text. Check its weights.")
    change = float((fp8 - baseline).mean())
    margin = _Z_95 * float((fp8 - baseline).std()) / math.sqrt(len(baseline))
    return Fp8Accuracy(
        tokens=len(baseline),
        dtype=known_dtype(model.dtype) or str(model.dtype),
        recipe=recipe,
        emulated=hooks.emulated,
        coverage=hooks.coverage,
        perplexity=math.exp(baseline.mean()),
        fp8_perplexity=math.exp(fp8.mean()),
        perplexity_change=math.expm1(change),
        interval=(math.expm1(change - margin), math.expm1(change + margin)),
        top_token_agreement=agreements / len(baseline),
        worst_layers=hooks.worst_layers(),
    )

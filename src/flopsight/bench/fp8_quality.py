"""A real model on the user's text, in its own precision and with FP8 weights and activations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flopsight.bench.device import Rig, out_of_memory
from flopsight.core.dtypes import known_dtype
from flopsight.core.errors import InputError, brief
from flopsight.counting.tracer.build import in_dtype, quiet
from flopsight.reports.results.inference import Accuracy, LayerError

_WINDOW, _FEWEST_TOKENS, _CHARACTERS = 512, 32, 40
_WORST = 5
_Z = 1.96


def quantised(
    x: torch.Tensor, kind: torch.dtype, by_row: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row, or the whole, is scaled so that its largest value is the format's."""
    x, most = x.float(), torch.finfo(kind).max
    largest = x.abs().amax(1, keepdim=True) if by_row else x.abs().amax()
    scale = largest.clamp(min=1e-12) / most
    return (x / scale).clamp(-most, most).to(kind), scale


def product(
    x: torch.Tensor, weight: torch.Tensor, kind: torch.dtype, by_row: bool, native: bool
) -> torch.Tensor:
    """x times the transposed weight. Emulation rounds the same values, and sums them in fp32."""
    (a, a_scale), (b, b_scale) = (
        quantised(each.contiguous(), kind, by_row) for each in (x, weight)
    )
    if native:
        return torch._scaled_mm(a, b.t(), a_scale, b_scale.t(), out_dtype=torch.bfloat16)
    return (a.float() * a_scale) @ (b.float() * b_scale).t()


class _Layers:
    """Every linear layer but the head. Until `active`, FP8 is only measured beside the real."""

    def __init__(self, model: Any, rig: Rig, by_row: bool) -> None:
        self.active, self._by_row, self._kind = False, by_row, rig.type_of("fp8")
        self._native = not rig.lacks("fp8")
        self.emulated = not self._native
        self.sums: dict[str, list[float]] = {}
        ends = (model.get_output_embeddings(), model.get_input_embeddings())
        own = 0
        for name, part in model.named_modules():
            if (type(part) is nn.Linear or type(part).__name__ == "Conv1D") and part not in ends:
                part.register_forward_hook(self._hook(name))
                own += part.weight.numel()
        tables = {id(p.weight) for p in model.modules() if p in ends or isinstance(p, nn.Embedding)}
        matrices = (w.numel() for w in model.parameters() if w.ndim > 1 and id(w) not in tables)
        self.coverage = own / (sum(matrices) or 1)

    def _hook(self, name: str) -> Callable[..., torch.Tensor | None]:
        def hook(layer: Any, args: Any, real: torch.Tensor) -> torch.Tensor | None:
            if not real.numel():
                return None
            weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
            found = self._product(args[0].reshape(-1, weight.shape[1]), weight).view(real.shape)
            found = (found if layer.bias is None else found + layer.bias).to(real.dtype)
            if self.active:
                return found
            sums = self.sums.setdefault(name, [0, 0])
            sums[0] += float((found.float() - real.float()).square().sum())
            sums[1] += float(real.float().square().sum())
            return None

        return hook

    def _product(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        try:
            return product(x, weight, self._kind, self._by_row, self._native)
        except RuntimeError:
            if not self._native:
                raise
            self.emulated = True
            return product(x, weight, self._kind, self._by_row, native=False)


def _loaded(name: str, device: torch.device) -> tuple[Any, Any]:
    import transformers

    shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{name} is quantised already. Give the model that it was made from.")
        masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if getattr(config, "is_encoder_decoder", False) or (
            masked and not getattr(config, "is_decoder", False)
        ):
            raise InputError(f"{name} is no causal language model, so it has no perplexity.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, trust_remote_code=False, **in_dtype("auto")
        )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"--eval needs the weights of {name}, which did not load ({brief(error)}). Give "
            "--model as a Hub id with its owner, or as a folder."
        ) from None
    finally:
        if shown:
            transformers.logging.enable_progress_bar()
    return model.to(device).eval(), tokenizer


def evaluate(
    name: str, text: str, most_tokens: int, recipe: str, rig: Rig, tell: Callable[[str], None]
) -> Accuracy:
    try:
        with quiet(), torch.inference_mode():
            tell(f"loading {name}")
            return _evaluate(*_loaded(name, rig.device), text, most_tokens, recipe, rig, tell)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise InputError(f"{name} does not fit on {rig.name}. Evaluate a smaller one.") from None


def _evaluate(
    model: Any,
    tokenizer: Any,
    text: str,
    most_tokens: int,
    recipe: str,
    rig: Rig,
    tell: Callable[[str], None],
) -> Accuracy:
    ids = tokenizer(text[: most_tokens * _CHARACTERS], add_special_tokens=False)["input_ids"]
    if len(ids := ids[:most_tokens]) < _FEWEST_TOKENS:
        raise InputError(f"the text has {len(ids)} tokens. Give {_FEWEST_TOKENS} or more.")
    # Some models go astray without the mark that their tokenizer puts first.
    first = [each for each in tokenizer("a")["input_ids"][:1] if each == tokenizer.bos_token_id]
    width = min(_WINDOW, getattr(model.config, "max_position_embeddings", None) or _WINDOW) - len(
        first
    )
    layers = _Layers(model, rig, recipe == "rowwise")
    losses: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
    same = 0
    for start in range(0, len(ids) - 1, width):
        tell(f"token {start:,} of {len(ids):,}")
        row, tops = torch.tensor([*first, *ids[start : start + width]], device=rig.device), []
        for layers.active in (False, True):
            scores = model(input_ids=row[None], use_cache=False).logits[0, :-1].float()
            loss = nn.functional.cross_entropy(scores, row[1:], reduction="none")
            losses[layers.active].append(loss.cpu().double())
            tops.append(scores.argmax(1))
        same += int((tops[0] == tops[1]).sum())
    own, fp8 = map(torch.cat, losses)
    if not (own.isfinite().all() and fp8.isfinite().all()):
        raise InputError("the model's scores are not finite on this text. Check its weights.")
    change, reach = float((fp8 - own).mean()), _Z * float((fp8 - own).std()) / math.sqrt(len(own))
    errors = (
        LayerError(name=n, error=math.sqrt(a / (b or 1))) for n, (a, b) in layers.sums.items()
    )
    return Accuracy(
        tokens=len(own),
        dtype=known_dtype(model.dtype) or str(model.dtype),
        recipe=recipe,
        emulated=layers.emulated,
        coverage=layers.coverage,
        perplexity=math.exp(own.mean()),
        fp8_perplexity=math.exp(fp8.mean()),
        perplexity_change=math.expm1(change),
        interval=(math.expm1(change - reach), math.expm1(change + reach)),
        top_token_agreement=same / len(own),
        worst_layers=tuple(sorted(errors, key=lambda each: -each.error)[:_WORST]),
    )

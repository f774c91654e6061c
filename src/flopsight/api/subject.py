"""From the model options, as typed, to something that can be counted."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flopsight.api.options.declaration import flag
from flopsight.api.options.shared import ModelKeywords
from flopsight.api.workload import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.errors import InputError, choice
from flopsight.core.ledger import Ledger
from flopsight.core.media import Media
from flopsight.core.model import Model
from flopsight.core.quantities import short
from flopsight.core.workload import Workload
from flopsight.counting import conventions, footprints
from flopsight.counting.config import MAX_LAYERS
from flopsight.counting.count import count
from flopsight.counting.media import patch_tokens
from flopsight.counting.shapes import from_shapes
from flopsight.counting.source import Source

if TYPE_CHECKING:
    from flopsight.counting.tracer.inputs import Call

_PARAMS_TOLERANCE = 0.05
_WHOLE_SHAPE = ("layers", "hidden", "heads", "ffn", "vocab")
_ATTENTION_SHAPE = {"layers", "hidden", "heads", "kv_heads", "head_dim"}


class Subject:
    """A model as the user described it: by a config or module, by its shape, or by its size."""

    def __init__(
        self, model: object, options: Mapping[str, Any], media: Media | None = None
    ) -> None:
        """Of a command's `options`, it reads the `ModelKeywords`."""
        own = {name: options.get(name) for name in ModelKeywords.__annotations__}
        typed = {
            name: value for name, value in own.items() if value is not None and value is not False
        }
        sizes = {
            name: (quantities.length if name == "window" else quantities.count)(value, flag(name))
            for name, value in typed.items()
            if name not in ("mlp", "tied")
        }
        self.params, self.active = sizes.pop("params", None), sizes.pop("active_params", None)
        if self.params and self.active and self.active > self.params:
            raise InputError("--active-params is more than --params. Swap them, or correct one.")
        shape = [name for name in typed if not name.endswith("params")]
        if model is not None and shape:
            raise InputError(f"--model already has a shape. Leave out {flag(shape[0])}.")

        self.source = None if model is None else Source(model, media)
        if media and self.source is None:
            media.allow_only("a shape or a size describes a text model")
        self._media = media or Media()
        self.model: Model | None = self.source.model if self.source else None
        self._attention_width: int | None = None
        self._sizes = sizes
        if (self.params or self.active) and _ATTENTION_SHAPE.issuperset(shape):
            self._attention_width = _attention_width(sizes) if shape else None
        elif shape:
            self.model = _from_shapes(sizes, options)
        self._origin = "shapes"
        self.known = bool(self.source or self.model or self.params or self.active)

    @classmethod
    def of(cls, model: Model, origin: str) -> "Subject":
        subject = cls(None, {})
        subject.model, subject._origin, subject.known = model, origin, True
        return subject

    def workload(self, options: WorkloadOptions, batch: int = 1) -> Workload:
        """An image's length follows from its size, which is the config's unless one was given."""
        image_len = None
        if self.model and self.model.patch:
            image_len = patch_tokens(self.model, self._media)
        return options.workload(bool(self.source and self.source.has_decoder), image_len, batch)

    def ledger(self, workload: Workload, call: "Call | None" = None) -> Ledger:
        if self.source or self.model:
            ledger = self._counted(workload, call)
            groups = sorted({term.group for term in ledger.terms})
            if absent := sorted(workload.dtypes.keys() - groups):
                raise InputError(
                    f"{ledger.name} has no {absent[0]}. Choose --component-dtype from "
                    f"{', '.join(groups)}."
                )
            return self._with_given_size(ledger)
        active = self.active or self.params
        if active is None:
            raise InputError("no model. Give --model, --params, or the shape (--layers and so on).")
        if workload.lora_rank or workload.frozen_layers or workload.mtp or workload.dtypes:
            raise InputError(
                "--lora-rank, --frozen-layers, --mtp and --component-dtype need the architecture. "
                "Give --model, or the whole shape."
            )
        ledger = conventions.from_params(
            self.params or active, active, self._attention_width, workload.phase, workload.recompute
        )
        # Active parameters alone tell of an MoE whose size is not known.
        return replace(ledger, params=self.params)

    def with_bytes(self, ledger: Ledger) -> Ledger:
        if self.source:
            return self.source.with_bytes(ledger)
        if self.model:
            own = footprints.of_model(self.model, ledger.phase == "decode")
        else:
            active = self.active or self.params or 1
            own = footprints.of_size(self.params or active, active, self._sizes)
        return replace(ledger, footprint=own)

    def _counted(self, workload: Workload, call: "Call | None") -> Ledger:
        if self.source:
            return self.source.ledger(workload, call)
        assert self.model
        return count(self.model, workload, self._origin)

    def _with_given_size(self, ledger: Ledger) -> Ledger:
        """A size given beside the architecture is N for the rules of thumb, if it fits."""
        pairs = {
            "--params": (self.params, ledger.params),
            "--active-params": (self.active, ledger.active_params),
        }
        for option, (given, counted) in pairs.items():
            if given and counted and abs(given / counted - 1) > _PARAMS_TOLERANCE:
                raise InputError(
                    f"{option} is {short(given)}, but {ledger.name} has {short(counted)}. Correct "
                    f"the model or its shape (--tied, --mlp, --kv-heads), or leave out {option}."
                )
        active = self.active or (None if ledger.sparse else self.params)
        if active is None:
            return ledger
        return replace(
            ledger,
            params=(self.params or ledger.params) if ledger.sparse else active,
            active_params=active,
            formulas={
                **ledger.formulas,
                **conventions.from_terms(active, ledger.terms, ledger.phase),
            },
        )


def _attention_width(sizes: dict[str, int]) -> int:
    """L·H·Q. Without a head width, H·Q is taken to be the model's width."""
    width = sizes.get("heads", 0) * sizes.get("head_dim", 0) or sizes.get("hidden")
    if not width or "layers" not in sizes:
        raise InputError(
            "the shape is incomplete. Beside --params, give --layers, --heads and --head-dim, or "
            "none of them."
        )
    return sizes["layers"] * width


def _from_shapes(sizes: dict[str, int], options: Mapping[str, Any]) -> Model:
    if missing := [flag(name) for name in _WHOLE_SHAPE if name not in sizes]:
        raise InputError(
            f"the shape is incomplete. Add {', '.join(missing)}; or give --params with no more "
            "than --layers, --heads and --head-dim."
        )
    if sizes["layers"] > MAX_LAYERS:
        raise InputError(f"--layers is over the limit of {MAX_LAYERS:,}.")
    return from_shapes(
        depth=sizes["layers"],
        hidden=sizes["hidden"],
        heads=sizes["heads"],
        kv_heads=sizes.get("kv_heads"),
        head_dim=sizes.get("head_dim"),
        ffn=sizes["ffn"],
        vocab=sizes["vocab"],
        gated=choice(options.get("mlp") or "gated", ("gated", "plain"), "--mlp") == "gated",
        tied=bool(options.get("tied")),
        window=sizes.get("window"),
        experts=sizes.get("experts"),
        top_k=sizes.get("top_k"),
    )

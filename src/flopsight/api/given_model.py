"""The model that a command is given, and its FLOP count."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flopsight.api.options.declaration import flag
from flopsight.api.options.shared import ModelKeywords
from flopsight.api.workload_options import WorkloadOptions
from flopsight.core import quantities
from flopsight.core.errors import InputError, parse_choice
from flopsight.core.ledger import Ledger
from flopsight.core.literals import Origin
from flopsight.core.measures import Counts
from flopsight.core.media import Media
from flopsight.core.model import Model
from flopsight.core.quantities import short
from flopsight.core.workload import Workload
from flopsight.counting import conventions
from flopsight.counting.count import count_model
from flopsight.counting.media import patch_tokens
from flopsight.counting.source import CountableModel

if TYPE_CHECKING:
    from flopsight.counting.tracer.inputs import ExampleCall

_PARAMS_TOLERANCE = 0.05
_WHOLE_SHAPE = ("layers", "hidden", "heads", "ffn", "vocab")
_ATTENTION_SHAPE = {"layers", "hidden", "heads", "kv_heads", "head_dim"}


class GivenModel:
    """A model as the user described it: by a config or module, by its shape, or by its size.

    `source` is the config or module. `architecture` is known from a whole shape, or from a config
    that a reader covers. The user may also have described no model at all.
    """

    def __init__(
        self, model: object, options: Mapping[str, Any], media: Media | None = None
    ) -> None:
        """Of a command's `options`, it reads the `ModelKeywords`."""
        values = {name: options.get(name) for name in ModelKeywords.__annotations__}
        given = [name for name, value in values.items() if value is not None and value is not False]
        self._sizes = {
            name: _parse_size(name, values[name]) for name in given if name not in ("mlp", "tied")
        }
        self._params = self._sizes.pop("params", None)
        self._active_params = self._sizes.pop("active_params", None)
        if self._params and self._active_params and self._active_params > self._params:
            raise InputError("--active-params is more than --params. Swap them, or correct one.")
        shape = [name for name in given if name not in ("params", "active_params")]
        if model is not None and shape:
            raise InputError(f"--model already has a shape. Leave out {flag(shape[0])}.")

        self.source = None if model is None else CountableModel(model, media)
        if media and self.source is None:
            media.allow_only("a shape or a size describes a text model")
        self._media = media or Media()
        self._origin: Origin = "shapes"
        self._attention_width: int | None = None
        self.architecture: Model | None = None
        if self.source:
            self.architecture = self.source.model
        elif shape and (self._params or self._active_params) and set(shape) <= _ATTENTION_SHAPE:
            self._attention_width = _attention_width(self._sizes)
        elif shape:
            self.architecture = _architecture_from_shape(self._sizes, options)

    @classmethod
    def from_architecture(cls, architecture: Model, origin: Origin) -> "GivenModel":
        """`origin` says where it came from, and goes into the report."""
        model = cls(None, {})
        model.architecture = architecture
        model._origin = origin
        return model

    @property
    def has_layers(self) -> bool:
        """Whether it can be counted layer by layer, and not only by a rule of thumb."""
        return bool(self.source or self.architecture)

    @property
    def is_known(self) -> bool:
        return bool(self.has_layers or self._params or self._active_params)

    @property
    def max_len(self) -> int | None:
        """The longest sequence that its config declares."""
        return self.source.max_len if self.source else None

    @property
    def tokenless_sample(self) -> Counts | None:
        """The measures of one sample, once a count has shown that the model takes no tokens."""
        return self.source.sample if self.source else None

    def workload(self, options: WorkloadOptions, batch: int = 1) -> Workload:
        """An image's length follows from its size, which is the config's unless one was given."""
        image_len = None
        if self.architecture and self.architecture.patch:
            image_len = patch_tokens(self.architecture, self._media)
        is_encoder_decoder = bool(self.source and self.source.has_decoder)
        return options.workload(is_encoder_decoder, image_len, batch)

    def ledger(self, workload: Workload, call: "ExampleCall | None" = None) -> Ledger:
        """The FLOP count. `call` has the example inputs of a module."""
        if self.source:
            ledger = self.source.ledger(workload, call)
        elif self.architecture:
            ledger = count_model(self.architecture, workload, self._origin)
        else:
            return self._ledger_from_size(workload)
        groups = sorted({term.group for term in ledger.terms})
        if absent := sorted(workload.dtypes.keys() - groups):
            raise InputError(
                f"{ledger.name} has no {absent[0]}. Choose --component-dtype from "
                f"{', '.join(groups)}."
            )
        return self._with_given_size(ledger)

    def with_bytes(self, ledger: Ledger) -> Ledger:
        """The ledger with the sizes of the weights and of the KV cache."""
        if self.source:
            return self.source.with_bytes(ledger)
        from flopsight.counting import footprints

        if self.architecture:
            footprint = footprints.of_model(self.architecture, ledger.phase == "decode")
        else:
            active = self._active_params or self._params or 1
            footprint = footprints.of_size(self._params or active, active, self._sizes)
        return replace(ledger, footprint=footprint)

    def _ledger_from_size(self, workload: Workload) -> Ledger:
        active = self._active_params or self._params
        if active is None:
            raise InputError(
                "no model was given. Give --model, --params, or the shape (--layers and so on)."
            )
        if workload.lora_rank or workload.frozen_layers or workload.mtp or workload.dtypes:
            raise InputError(
                "--lora-rank, --frozen-layers, --mtp and --component-dtype need the architecture. "
                "Give --model, or the whole shape."
            )
        params = self._params or active
        ledger = conventions.from_params(
            params, active, self._attention_width, workload.phase, workload.recompute
        )
        # Active parameters alone tell of an MoE whose size is not known.
        return replace(ledger, params=self._params)

    def _with_given_size(self, ledger: Ledger) -> Ledger:
        """A size given beside the architecture is N for the rules of thumb, if it fits."""
        _check_size("--params", self._params, ledger.params, ledger)
        _check_size("--active-params", self._active_params, ledger.active_params, ledger)
        if ledger.sparse:
            active = self._active_params
            params = self._params or ledger.params
        else:
            params = active = self._active_params or self._params
        if active is None:
            return ledger
        rules_of_thumb = conventions.from_terms(active, ledger.terms, ledger.phase)
        formulas = {**ledger.formulas, **rules_of_thumb}
        return replace(ledger, params=params, active_params=active, formulas=formulas)


def _parse_size(keyword: str, value: Any) -> int:
    parse = quantities.length if keyword == "window" else quantities.count
    return parse(value, flag(keyword))


def _check_size(option: str, given: int | None, counted: int | None, ledger: Ledger) -> None:
    if given and counted and abs(given / counted - 1) > _PARAMS_TOLERANCE:
        raise InputError(
            f"{option} is {short(given)}, but {ledger.name} has {short(counted)}. Correct "
            f"the model or its shape (--tied, --mlp, --kv-heads), or leave out {option}."
        )


def _attention_width(sizes: dict[str, int]) -> int:
    """Layers × heads × head width. Without a head width, the last two make the model's width."""
    width = sizes.get("heads", 0) * sizes.get("head_dim", 0) or sizes.get("hidden")
    if not width or "layers" not in sizes:
        raise InputError(
            "the shape is incomplete. With --params, give --layers, --heads and --head-dim, or "
            "none of them."
        )
    return sizes["layers"] * width


def _architecture_from_shape(sizes: dict[str, int], options: Mapping[str, Any]) -> Model:
    from flopsight.counting.shapes import from_shapes

    if missing := [flag(name) for name in _WHOLE_SHAPE if name not in sizes]:
        raise InputError(
            f"the shape is incomplete. Add {', '.join(missing)}; or give --params with no more "
            "than --layers, --heads and --head-dim."
        )
    return from_shapes(
        depth=sizes["layers"],
        hidden=sizes["hidden"],
        heads=sizes["heads"],
        kv_heads=sizes.get("kv_heads"),
        head_dim=sizes.get("head_dim"),
        ffn=sizes["ffn"],
        vocab=sizes["vocab"],
        gated=parse_choice(options.get("mlp") or "gated", ("gated", "plain"), "--mlp") == "gated",
        tied=bool(options.get("tied")),
        window=sizes.get("window"),
        experts=sizes.get("experts"),
        top_k=sizes.get("top_k"),
    )

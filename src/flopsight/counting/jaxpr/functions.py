"""Telling a JAX function from the other things that a model may be, without importing JAX."""

import sys

from flopsight.counting.source import is_module


def is_jax_function(model: object) -> bool:
    """Whether it can be called, is not torch's, and JAX is loaded."""
    is_model = is_module(model) or isinstance(model, type) or hasattr(model, "to_dict")
    return "jax" in sys.modules and callable(model) and not is_model

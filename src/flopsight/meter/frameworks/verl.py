"""verl, whose rollouts come from vLLM or SGLang servers that share the workers' devices."""

from collections.abc import Callable
from typing import Any, NoReturn

from flopsight.core.import_hooks import when_imported
from flopsight.meter.frameworks.versions import not_understood
from flopsight.meter.hooks import module_calls
from flopsight.pytorch.patching import Patches


def on_colocated_engine(patches: Patches, found: Callable[[], None]) -> None:
    """A worker that takes turns with such a server makes an adapter for it.

    Without the adapters' class, rollouts would go unnoticed. The meter then stops at the job's next
    call of a model.
    """

    def refuse(*_: Any) -> NoReturn:
        raise not_understood("verl", "the rollouts")

    def hook(rollout: Any) -> None:
        if hasattr(rollout, "BaseRollout"):
            patches.listen(rollout.BaseRollout, "__init__", lambda *_: found())
        elif patches.open:
            module_calls.hook_calls(patches, refuse)

    when_imported("verl.workers.rollout", hook)

"""verl, whose rollouts come from vLLM or SGLang servers that share the workers' devices."""

from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NoReturn

from flopsight.core.import_hooks import when_imported
from flopsight.meter.frameworks.versions import not_understood
from flopsight.meter.hooks import module_calls
from flopsight.pytorch.patching import Patches


def on_colocated_engine(patches: Patches, found: Callable[[], None]) -> None:
    """verl builds a `BaseRollout` when a rollout server shares the worker's devices.

    If a verl has moved that class or its package, rollouts would go unnoticed. The meter then
    stops at the job's next call of a model.
    """

    def refuse(*_: Any) -> NoReturn:
        raise not_understood("verl", "the rollouts")

    def refuse_next_call() -> None:
        if patches.open:
            module_calls.hook_calls(patches, refuse)

    def look_for_rollouts(verl: Any) -> None:
        # `importlib.util.find_spec` would import `verl.workers`, which the job has not asked for.
        folders = [str(Path(folder, "workers")) for folder in getattr(verl, "__path__", ())]
        if folders and PathFinder.find_spec("rollout", folders) is None:
            refuse_next_call()

    def hook_rollouts(rollout: Any) -> None:
        if hasattr(rollout, "BaseRollout"):
            patches.listen(rollout.BaseRollout, "__init__", lambda *_: found())
        else:
            refuse_next_call()

    when_imported("verl", look_for_rollouts)
    when_imported("verl.workers.rollout", hook_rollouts)

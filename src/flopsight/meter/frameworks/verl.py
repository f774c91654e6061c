"""verl, whose rollouts come from vLLM or SGLang servers that share the workers' devices."""

import sys
from collections.abc import Callable
from typing import Any

from flopsight.core.errors import InputError
from flopsight.core.import_hooks import when_imported
from flopsight.pytorch.patching import Patches


def on_colocated_engine(patches: Patches, found: Callable[[], None]) -> None:
    """A worker that takes turns with such a server makes an adapter for it.

    If the adapters' class is not where it is known to be, rollouts would go unnoticed. The meter
    then stops, and not the job.
    """

    def hook(rollout: Any) -> None:
        if not hasattr(rollout, "BaseRollout"):
            version = getattr(sys.modules.get("verl"), "__version__", "of this version")
            raise InputError(f"the rollouts of verl {version} are not understood.")
        patches.listen(rollout.BaseRollout, "__init__", lambda *_: found())

    when_imported("verl.workers.rollout", patches.guarded(hook))

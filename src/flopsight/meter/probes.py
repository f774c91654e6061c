"""The hooks that time compilation and the waits for other ranks, and that read the device."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from flopsight.core.errors import describe_error
from flopsight.core.finding_codes import Code
from flopsight.meter.faults import Faults
from flopsight.meter.recorder import BLOCKED, Recorder

if TYPE_CHECKING:
    from flopsight.meter.hooks.generate import Call
    from flopsight.pytorch.patching import Patches


class Hooks:
    def __init__(self, faults: Faults, on_fault: Callable[[Exception], None]) -> None:
        self._faults, self._on_fault = faults, on_fault
        self._open = ExitStack()
        self._first_step = self._open.enter_context(ExitStack())

    def start(self, recorder: Recorder) -> None:
        if "torch" in sys.modules:
            from flopsight.meter.hooks.events import on_compiling

            on_compiling(self.patches(), recorder.compiled)

    def time_generate(self, module: Any, on_call: "Callable[[Call], None]") -> None:
        """Until the first step, after which the job is one of training."""
        from flopsight.meter.hooks.generate import Listener
        from flopsight.pytorch.patching import Patches
        from flopsight.pytorch.wrappers import find_transformers_model

        model = find_transformers_model(module)
        if hasattr(model, "generate") and hasattr(model, "prepare_inputs_for_generation"):
            patches = Patches(self._untimed)
            self._first_step.callback(patches.close)
            Listener(patches, model, on_call)

    def _untimed(self, error: Exception) -> None:
        action = "Time it yourself, and use `flopsight calc --phase decode`."
        self._faults.warn(Code.WORK_UNREAD, "A call of generate() is not counted", error, action)

    def begin(self, recorder: Recorder, device: Any) -> None:
        self._first_step.close()
        if recorder.log.world_size > 1:
            from flopsight.meter.distributed.waits import Waits

            Waits(
                self.patches(),
                lambda: recorder.now() if recorder.times_waits() else None,
                lambda start: recorder.wait(BLOCKED, start, recorder.now()),
            )
        if device is not None:
            try:
                self._sample(recorder, device)
            except Exception as error:
                self._no_readings(error)

    def close(self) -> None:
        self._open.close()

    def patches(self) -> "Patches":
        """For hooks that last until `close`."""
        from flopsight.pytorch.patching import Patches

        patches = Patches(self._on_fault)
        self._open.callback(patches.close)
        return patches

    def _sample(self, recorder: Recorder, device: Any) -> None:
        from flopsight.hardware import torch_device
        from flopsight.hardware.nvml import NvmlSampler

        if uuid := torch_device.nvidia_uuid(device):
            sampler = NvmlSampler(uuid, self._no_readings)
            self._open.callback(sampler.close)
            recorder.readings = sampler.take

    def _no_readings(self, error: Exception) -> None:
        self._faults.note(
            Code.TELEMETRY_UNREAD.info(
                message=f"The device's clock and power are not recorded: {describe_error(error)}.",
                action="Check that `nvidia-smi` works where the job runs.",
            )
        )

"""The list of record files that one `flopsight run` command has opened.

The command's processes add to it, and read it to continue their own run. The launcher reads it for
the live line and the report. It is a hidden folder beside the runs, and not in the temporary
folder, which jobs and schedulers clear. It exists from the first record until the launcher ends.
"""

import math
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flopsight.core.process_id import ProcessId
from flopsight.core.streams import standard_descriptors_reserved
from flopsight.sources.record import locks


@dataclass(frozen=True)
class LaunchIndex:
    """One small file for each record, so that processes never write to the same one."""

    folder: Path
    launcher: ProcessId

    def add(self, record: Path) -> None:
        # The launcher locks the run when it next looks here. This process may have ended by then.
        locks.reserve(record.parent, self.launcher)
        self.folder.mkdir(exist_ok=True)
        with standard_descriptors_reserved():
            (self.folder / f"{time.time_ns()}-{os.getpid()}").write_bytes(os.fsencode(record))

    def records(self, before: float = math.inf) -> list[Path]:
        """Those that were opened `before` a Unix time and still exist, the earliest first."""
        names = []
        with suppress(OSError), standard_descriptors_reserved():
            for entry in sorted(self.folder.glob("[0-9]*-*")):
                opened_ns = int(entry.name.partition("-")[0])
                if opened_ns / 1e9 < before:
                    names.append(os.fsdecode(entry.read_bytes()))
        # An entry that is still being written names no file.
        return [Path(name) for name in names if os.path.isfile(name)]

    def remove(self) -> None:
        for record in self.records():
            locks.cancel_reservation(record.parent, self.launcher)
        shutil.rmtree(self.folder, ignore_errors=True)

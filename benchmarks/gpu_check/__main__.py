"""The entry point. It says so plainly if this Python is too old to load the rest."""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(
        "gpu-check needs Python 3.10 or newer. "
        "Name the one that has your torch: make gpu-check PYTHON=path/to/python"
    )

from gpu_check.main import main, stop_on_signals

stop_on_signals()
sys.exit(main())

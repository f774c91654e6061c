import compileall
import json
import os
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import flopsight
from flopsight.cli.main import main
from flopsight.meter import clock, meter, recorder

SHARED = Path(__file__).parents[2] / "shared"
STARTUP = Path(__file__).parent / "support/startup"


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="rewrite tests/snapshots")


def pytest_configure():
    # Each core has a test of its own, so more threads would only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # The jobs are tiny, so compiling takes most of their time. Inductor would build and load a
    # probe of each instruction set in every process, and LLVM would optimise XLA's loops.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package.
    compileall.compile_dir(Path(flopsight.__file__).parent, quiet=2)
    runpy.run_path(str(STARTUP / "sitecustomize.py"))
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(STARTUP) not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, str(STARTUP)]))


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked:
        import torch

        for item in marked if not torch.cuda.is_available() else ():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="session")
def own_environment(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("FLOPSIGHT_DEVICES", None)


@pytest.fixture
def reference():
    if not SHARED.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED / "reference"


class Command:
    """Runs the command line in this process. A string is split at its spaces."""

    def __init__(self, capsys):
        self._capsys = capsys

    def _run(self, words):
        argv = [part for word in words for part in (word.split() if type(word) is str else [word])]
        self._capsys.readouterr()
        status = main(list(map(str, argv)))
        return status, *self._capsys.readouterr()

    def text(self, *words):
        status, out, err = self._run(words)
        assert (status, err) == (0, "")
        return out

    def __call__(self, *words):
        result = json.loads(self.text(*words, "--json"))
        assert result["schema"] == 1
        return {**result, "codes": [finding["code"] for finding in result["findings"]]}

    def error(self, *words):
        status, out, err = self._run(words)
        assert (status, out) == (2, "")
        assert err.count("\n") == 1
        return err


@pytest.fixture
def cli(capsys):
    return Command(capsys)


class FakeTime:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def fake_time(monkeypatch):
    """The meter's clocks move only by `sleep`."""
    fake = FakeTime()
    for module in (clock, meter, recorder):
        monkeypatch.setattr(module, "perf_counter", fake)
    epoch = time.time()
    monkeypatch.setattr(recorder, "time", SimpleNamespace(time=lambda: epoch + fake.now))
    return fake

"""A benchmark's file: the JSON that `bench --json` prints."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from flopsight.core.errors import InputError
from flopsight.core.files import read_json
from flopsight.reports.results.benchmark import FORMAT, VERSION, Benchmark

_SNIFFED = 4096


def is_benchmark(path: Path) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return f'"format":"{FORMAT}"'.encode() in b"".join(file.read(_SNIFFED).split())


def read(path: Path) -> Benchmark:
    data: Any = read_json(path)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f"{path} is no benchmark. Give a file that `flopsight bench` saved.")
    if isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise InputError(
            f"{path} is a version {data['version']} benchmark, and this flopsight reads up to "
            f"version {VERSION}. Upgrade flopsight."
        )
    try:
        shapes = [{**each, "pass_": each["pass"]} for each in data.get("shapes", ())]
        found = msgspec.convert({**data, "shapes": shapes, "saved": str(path)}, Benchmark)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again, or measure.") from None
    return found


class Saver:
    """Saves to `out` if it ends in .json, or else to a new file in it. It is tried at once."""

    def __init__(self, out: Path, kind: str) -> None:
        self._path = out if out.suffix.lower() == ".json" else None
        self._folder = out.parent if self._path else out
        self._draft = self._folder / f".{kind}.{os.getpid()}"
        try:
            if self._path and out.exists() and not (is_benchmark(out) and read(out).kind == kind):
                raise InputError(f"{out} exists, and is no benchmark of {kind}. Change --out.")
            self._folder.mkdir(parents=True, exist_ok=True)
            self._draft.touch()
            self._draft.unlink()
        except OSError as error:
            raise InputError(f"cannot write to {out}: {error.strerror}. Change --out.") from None

    def save(self, benchmark: Benchmark) -> Benchmark:
        numbers = count(1)
        while self._path is None:
            path = self._folder / f"{benchmark.kind}-{next(numbers):04}.json"
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                self._path = path
        saved = replace(benchmark, saved=str(self._path))
        self._draft.write_text(json.dumps(saved.to_dict(), indent=2) + "\n")
        self._draft.replace(self._path)
        return saved

"""Reading and saving a benchmark's file, which holds the JSON that `bench --json` prints."""

import json
import os
from dataclasses import replace
from pathlib import Path

import msgspec

from flopsight.core.errors import InputError
from flopsight.core.file_opening import STDIN, display_name, read_head
from flopsight.core.files import read_json
from flopsight.reports.results.benchmark import FORMAT, VERSION, Benchmark

# With its keys sorted, as by `jq -S`, the format comes after the findings and the layers.
_HEAD_BYTES = 2**16


def is_benchmark(path: Path) -> bool:
    """Whether a file begins as a benchmark does. A pipe is not read, since that would drain it."""
    if path == STDIN or not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    try:
        head = read_head(path, _HEAD_BYTES)
    except InputError:  # It may be an archive of several files, which another reader takes.
        return False
    # A job's log may hold the output of `bench --json` too.
    packed = b"".join(head.split())
    return packed.startswith(b"{") and f'"format":"{FORMAT}"'.encode() in packed


def read(path: Path) -> Benchmark:
    data = read_json(path)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(
            f"{display_name(path)} is not a benchmark. Give a file that `flopsight bench` saved."
        )
    if isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise InputError(
            f"{display_name(path)} is a version {data['version']} benchmark, and this flopsight "
            f"reads up to version {VERSION}. Upgrade flopsight."
        )
    try:
        shapes = [{**shape, "pass_": shape["pass"]} for shape in data.get("shapes", ())]
        return msgspec.convert({**data, "shapes": shapes, "saved": str(path)}, Benchmark)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise InputError(
            f"{display_name(path)} is damaged ({error}). Copy it again, or rerun the benchmark."
        ) from None


class BenchmarkSaver:
    """Saves a benchmark as it grows: to `out` if that ends in .json, or else to a new file in it.

    Whether the place can be written to is checked at once, before anything is measured.
    """

    def __init__(self, out: Path, kind: str) -> None:
        self._path = out if out.suffix.lower() == ".json" else None
        self._folder = out.parent if self._path else out
        self._draft = self._folder / f".{kind}.{os.getpid()}"
        try:
            if self._path and out.exists() and not (is_benchmark(out) and read(out).kind == kind):
                raise InputError(f"{out} exists, and is not a {kind} benchmark. Change --out.")
            self._folder.mkdir(parents=True, exist_ok=True)
            self._draft.touch()
            self._draft.unlink()
        except OSError as error:
            raise InputError(f"cannot write to {out}: {error.strerror}. Change --out.") from None

    def save(self, benchmark: Benchmark) -> Benchmark:
        """Replaces the file in one step, and returns the benchmark with the file's name in it."""
        self._path = self._path or self._create_numbered_file(benchmark.kind)
        saved = replace(benchmark, saved=str(self._path))
        self._draft.write_text(json.dumps(saved.to_dict(), indent=2) + "\n")
        self._draft.replace(self._path)
        return saved

    def _create_numbered_file(self, kind: str) -> Path:
        number = 1
        while True:
            path = self._folder / f"{kind}-{number:04}.json"
            try:
                path.touch(exist_ok=False)
                return path
            except FileExistsError:
                number += 1

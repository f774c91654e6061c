"""A benchmark's file: the JSON that `bench --json` prints."""

import json
import os
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from flopsight.core.bench import FORMAT, VERSION, Benchmark
from flopsight.core.errors import InputError
from flopsight.core.files import read_json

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


def place(out: Path, kind: str) -> Path:
    """`out` itself if it ends in .json, or else a new file in it. It is tried before any work."""
    try:
        if out.suffix.lower() == ".json":
            if out.exists() and not is_benchmark(out):
                raise InputError(f"{out} exists, and is no benchmark. Choose another --out.")
            path = out
        else:
            paths = (out / f"{kind}-{number:04}.json" for number in count(1))
            path = next(each for each in paths if not each.exists())
        path.parent.mkdir(parents=True, exist_ok=True)
        _draft(path).touch()
        _draft(path).unlink()
    except OSError as error:
        raise InputError(
            f"cannot write to {out}: {error.strerror}. Choose another --out."
        ) from None
    return path


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}")


def save(benchmark: Benchmark, path: Path) -> None:
    _draft(path).write_text(json.dumps(benchmark.to_dict(), indent=2) + "\n")
    _draft(path).replace(path)

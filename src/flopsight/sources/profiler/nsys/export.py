"""A profile as a plain SQLite file: unpacked if compressed, and exported if it is a report."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flopsight.core.archives import MAX_BYTES
from flopsight.core.errors import DamagedArchive, InputError
from flopsight.core.file_opening import (
    HEAD_BYTES,
    display_name,
    open_unpacked,
    packed_form,
    pieces_of,
)
from flopsight.sources.profiler.nsys.database import TABLES
from flopsight.sources.profiler.nsys.recognition import is_report

# Without --include-json, nsys leaves out NVTX payloads, which hold NCCL's message sizes.
_EXPORT_OPTIONS = ("--tables", ",".join(TABLES), "--include-json", "true")
_ERROR_LINE = re.compile(r"^.*\berror\b.*$", re.IGNORECASE | re.MULTILINE)


@contextmanager
def plain_database(path: Path) -> Iterator[Path]:
    """The file itself if it is a plain export, or else a temporary one."""
    needs_export = is_report(path)
    with path.open("rb") as file:
        is_packed = packed_form(file.read(HEAD_BYTES)) is not None
    if not (is_packed or needs_export):
        yield path
        return
    nsys = shutil.which("nsys")
    if needs_export and not nsys:
        raise _needs_nsys(path, is_packed)
    with tempfile.TemporaryDirectory(prefix="flopsight-") as scratch:
        plain = path
        if is_packed:
            plain = Path(scratch, "profile.nsys-rep" if needs_export else "profile.sqlite")
            _unpack(path, plain)
        if needs_export:
            plain = _export(str(nsys), plain, Path(scratch), source=path)
        yield plain


def _unpack(path: Path, target: Path) -> None:
    try:
        with open_unpacked(path, keep_archive=False) as (_, packed):
            _write(pieces_of(packed), target, source=path)
    except DamagedArchive as damage:
        raise damage.refusal() from None


def _write(pieces: Iterator[bytes], target: Path, source: Path) -> None:
    try:
        with target.open("wb") as file:
            for piece in pieces:
                file.write(piece)
                if file.tell() > MAX_BYTES:
                    raise InputError(
                        f"{source} is over the limit of 32 GiB unpacked. Unpack it first."
                    )
    except OSError as error:
        raise InputError(
            f"cannot unpack {source}: {error.strerror}. Unpack it yourself, or set TMPDIR to a "
            "folder with room."
        ) from None


def _export(nsys: str, report: Path, scratch: Path, source: Path) -> Path:
    """Runs `nsys export`. An older nsys refuses the options, and exports everything without."""
    export = scratch / "profile.sqlite"
    for options in (_EXPORT_OPTIONS, ()):
        export.unlink(missing_ok=True)
        # An absolute path cannot be taken for an option.
        words = ["--type", "sqlite", *options, "--output", str(export), str(report.absolute())]
        try:
            result = subprocess.run(
                [nsys, "export", *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "TMPDIR": str(scratch)},
                encoding="utf-8",
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise InputError(
                f"cannot run {nsys} to export {source}: {error.strerror}. Install Nsight Systems "
                "again, or give the report's SQLite export."
            ) from None
        if result.returncode == 0 and export.is_file():
            return export
    error_line = _ERROR_LINE.search(result.stdout)
    cause = error_line[0].strip(" .\r")[:200] if error_line else f"status {result.returncode}"
    raise InputError(
        f"nsys could not export {source} ({cause}). If the report is cut off, copy it again. If a "
        "newer nsys recorded it, export it with that one."
    )


def _needs_nsys(path: Path, is_packed: bool) -> InputError:
    report = path
    first_step = "Where Nsight Systems is installed,"
    if is_packed or display_name(path) != str(path):
        report = Path(path.stem if is_packed else path.name)
        first_step = "Unpack it. Then, where Nsight Systems is installed,"
    output, report_word = _shell_word(report.with_suffix(".sqlite")), _shell_word(report)
    return InputError(
        f"{path} is an Nsight Systems report, which only nsys can read, and nsys is not on PATH. "
        f"{first_step} export it, and give the export instead: nsys export --type sqlite "
        f"--include-json true --output {output} {report_word}"
    )


def _shell_word(path: Path) -> str:
    """A path as it can be pasted into a shell in this folder, and not be taken for an option."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))

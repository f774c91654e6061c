"""The files in a zip or a tar: its only one as a stream, or all of them in a temporary folder."""

import io
import shutil
import tarfile
import tempfile
import weakref
import zipfile
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from flopsight.core.compression import BombGuard, damaged
from flopsight.core.errors import DamagedArchive, InputError
from flopsight.core.file_opening import (
    ARCHIVE_FORMS,
    HEAD_BYTES,
    NSYS_REPORT_MAGIC,
    SQLITE_MAGIC,
    UNPACKED_FOLDERS,
    display_name,
    is_binary,
    open_unpacked,
    packed_form,
    pieces_of,
)

MAX_BYTES = 32 * 2**30
MOST_FILES = 5000
_WORKBOOK_PART = "xl/workbook.xml"
_ENCRYPTED_FLAG = 0x1
# A log may begin with zeros, and is still text.
_LOG_SUFFIXES = (".log", ".out", ".err")


class _Member(NamedTuple):
    """A file in an archive. `pieces` must be read before the next member is asked for."""

    path: PurePosixPath
    pieces: Iterator[bytes]


def only_file(file: io.BufferedReader, form: str, name: str) -> Generator[bytes, None, None]:
    """The content of an archive's one file. That of a workbook is its table, as CSV."""
    with _open_archive(file, form, name) as archive:
        if isinstance(archive, zipfile.ZipFile) and _is_workbook(archive):
            from flopsight.core.workbooks import workbook_as_csv

            yield workbook_as_csv(archive, name)
            return
        several = InputError(f"{name} holds several files. Unpack it, and give one of them.")
        # A tar has no index, so a second file shows only after the first has been read.
        if isinstance(archive, zipfile.ZipFile) and len(_zip_entries(archive)) > 1:
            raise several
        count = 0
        for count, member in enumerate(_members(archive, name), 1):
            if count > 1:
                raise several
            yield from member.pieces
        if not count:
            raise InputError(f"{name} is an empty archive. Check that it is the right file.")


class UnpackedArchive:
    """An archive's files in a temporary `folder`, which lasts as long as this object does."""

    def __init__(self, archive: Path) -> None:
        scratch = Path(tempfile.mkdtemp(prefix="flopsight-"))
        self.folder = scratch / archive.name
        UNPACKED_FOLDERS[self.folder] = display_name(archive)
        weakref.finalize(self, _remove, self.folder)
        self.folder.mkdir()

    def add(self, member: _Member) -> None:
        """Writes a file, unless it is binary, as a checkpoint is."""
        first = next(member.pieces, b"")
        head = first[:HEAD_BYTES]
        is_read = packed_form(head) or head.startswith((SQLITE_MAGIC, NSYS_REPORT_MAGIC))
        if is_binary(head) and not is_read and member.path.suffix not in _LOG_SUFFIXES:
            return
        target = self.folder / member.path
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                file.writelines(chain([first], member.pieces))
        except OSError as error:
            raise InputError(
                f"cannot unpack {display_name(target)}: {error.strerror}. Unpack the archive "
                "yourself, or set TMPDIR to a folder with room."
            ) from None


def _remove(folder: Path) -> None:
    del UNPACKED_FOLDERS[folder]
    shutil.rmtree(folder.parent, ignore_errors=True)


def unpack(path: Path) -> UnpackedArchive | None:
    """The files of an archive, or None if `open_bytes` can give all that `path` holds."""
    name = display_name(path)
    with open_unpacked(path, keep_archive=True) as (head, file):
        form = packed_form(head)
        if form not in ARCHIVE_FORMS:
            return None
        with _open_archive(file, str(form), name) as archive:
            if isinstance(archive, zipfile.ZipFile) and _is_workbook(archive):
                return None
            unpacked = UnpackedArchive(path)
            for member in _members(archive, name):
                unpacked.add(member)
            return unpacked


@contextmanager
def _open_archive(file: Any, form: str, name: str) -> Iterator[zipfile.ZipFile | tarfile.TarFile]:
    with ExitStack() as stack:
        archive: zipfile.ZipFile | tarfile.TarFile
        if form == "zip" and not file.seekable():
            # A zip's index is at its end.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        with _damage_named(name, form):
            if form == "zip":
                archive = stack.enter_context(zipfile.ZipFile(file))
            else:
                archive = stack.enter_context(tarfile.open(fileobj=file, mode="r|"))
        yield archive
        if form == "tar":
            # The checksum of the compression round it comes after the tar's own end.
            deque(pieces_of(file), maxlen=0)


@contextmanager
def _damage_named(name: str, form: str) -> Iterator[None]:
    """For bad data, these libraries raise their own errors, their codecs' and built-in ones."""
    try:
        yield
    except (InputError, DamagedArchive):
        raise
    except Exception:
        raise damaged(name, form) from None


def _is_workbook(archive: zipfile.ZipFile) -> bool:
    return _WORKBOOK_PART in archive.namelist()


def _members(archive: zipfile.ZipFile | tarfile.TarFile, name: str) -> Iterator[_Member]:
    if isinstance(archive, zipfile.ZipFile):
        return _zip_members(archive, name)
    return _tar_members(archive, name)


def _zip_entries(archive: zipfile.ZipFile) -> list[tuple[PurePosixPath, zipfile.ZipInfo]]:
    files = (entry for entry in archive.infolist() if not entry.filename.endswith("/"))
    return [(path, entry) for entry in files if (path := _safe_path(entry.filename))]


def _zip_members(archive: zipfile.ZipFile, name: str) -> Iterator[_Member]:
    def read(entry: zipfile.ZipInfo) -> Iterator[bytes]:
        if entry.flag_bits & _ENCRYPTED_FLAG:
            raise InputError(f"{name} is encrypted. Unpack it first.")
        with _damage_named(name, "zip"):
            try:
                file = archive.open(entry)
            except NotImplementedError:
                raise InputError(
                    f"{name} uses an unsupported compression method. Unpack it first."
                ) from None
            with closing(file):
                yield from pieces_of(file)

    entries = _zip_entries(archive)
    _check_limits(len(entries), sum(entry.file_size for _, entry in entries), name)
    guard = BombGuard(name)
    for path, entry in entries:
        yield _Member(path, guard.check(read(entry)))


def _tar_members(archive: tarfile.TarFile, name: str) -> Iterator[_Member]:
    def read(entry: tarfile.TarInfo) -> Iterator[bytes]:
        with _damage_named(name, "tar"):
            yield from pieces_of(archive.extractfile(entry))

    size = 0
    with _damage_named(name, "tar"):
        for count, entry in enumerate(archive, 1):
            size += entry.size
            _check_limits(count, size, name)
            # A link or a device is never followed or made.
            if entry.isfile() and (path := _safe_path(entry.name)):
                yield _Member(path, read(entry))


def _check_limits(file_count: int, size: int, name: str) -> None:
    if file_count > MOST_FILES:
        raise InputError(f"{name} is over the limit of {MOST_FILES:,} files. Unpack it first.")
    if size > MAX_BYTES:
        raise InputError(f"{name} is over the limit of 32 GiB unpacked. Unpack it first.")


def _safe_path(name: str) -> PurePosixPath | None:
    """A member's path, which cannot lead out of a folder. None for what macOS adds to archives."""
    parts = name.replace("\\", "/").replace(":", "_").split("/")
    parts = [part for part in parts if part.strip(". ")]
    if not parts or "__MACOSX" in parts or parts[-1].startswith(("._", ".DS_Store")):
        return None
    return PurePosixPath(*parts)

"""Encodings, compression, archives and workbooks, as the one opener of files gives them."""

import gc
import gzip
import io
import random
import re
import sys
import tarfile
import zipfile
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from support.saved_forms import COMPRESSORS, FORMS, tar_of, workbook_of, zip_of

from flopsight.core import archives, file_opening, workbooks
from flopsight.core.errors import InputError
from flopsight.core.file_opening import decode_text, display_name, open_bytes
from flopsight.core.files import read_json, read_text

TEXT = "name,note\ncaf\xe9,5 \u20ac\n" * 40


@pytest.fixture
def saved(tmp_path):
    def save(data, name="input"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


class SlowPipe(io.RawIOBase):
    """Gives one byte at a time, and cannot seek."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._data.readinto(memoryview(buffer)[:1])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_text_from_a_file_or_a_pipe(form, saved, monkeypatch):
    data = FORMS[form](TEXT)
    assert read_text(saved(data)) == TEXT
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(SlowPipe(data))))
    assert read_text(Path("-")) == TEXT


@pytest.mark.parametrize("compress", COMPRESSORS.values())
def test_compressed_files_may_be_joined(compress, saved):
    assert read_text(saved(compress(b"a\n") + compress(b"b\n"))) == "a\nb\n"


def test_one_bad_byte_does_not_turn_utf8_into_cp1252():
    assert decode_text("\u2588 5".encode() + b"\xe2\x96") == "\u2588 5\ufffd"


@pytest.mark.parametrize("form", ["gz", "zst", "bz2", "xz", "zip", "tar.gz", "xlsx"])
def test_damage_anywhere_gives_the_text_or_a_refusal(form, saved):
    draw = random.Random(form)
    data = workbook_of({"a": [["a", "b"], [1, 2]]}) if form == "xlsx" else FORMS[form](TEXT)
    whole = read_text(saved(data))
    for _ in range(40):
        at = draw.randrange(12, len(data))
        flipped = data[:at] + bytes([data[at] ^ 255]) + data[at + 1 :]
        # zstd's library writes no checksum unless it is asked to.
        for damaged in (data[:at], data[:at] if form == "zst" else flipped):
            try:
                text = read_text(saved(damaged))
            except InputError:
                continue
            assert text == whole


@pytest.mark.parametrize("pattern", [b"\0", b" ", b"\n", b"1,5\n", b"words with no line end "])
@pytest.mark.parametrize("form", ["gz", "zst", "zip"])
def test_a_bomb_is_refused_before_any_reader_sees_it(form, pattern, saved):
    content = pattern * (34 * 2**20 // len(pattern))
    data = zip_of({"a": content}) if form == "zip" else COMPRESSORS[form](content)
    with pytest.raises(InputError, match="decompression bomb"), open_bytes(saved(data)) as file:
        file.read(1)


@pytest.mark.parametrize("line", [b"WARNING: slow\n", b'GPU_UTIL{gpu="0"} 0\r'])
def test_one_line_of_text_over_and_over_is_no_bomb(line, saved):
    content = line * (34 * 2**20 // len(line)) + b"step 1\n"
    with open_bytes(saved(COMPRESSORS["zst"](content))) as file:
        assert file.read() == content


@pytest.mark.parametrize("line_count", [1, 3000])
def test_the_same_lines_are_a_bomb_only_if_nothing_breaks_them(line_count, saved, monkeypatch):
    monkeypatch.setattr("flopsight.core.compression.MAX_REPEATED_TEXT_MIB", 4)
    lines = b"".join(b"WARNING: rank %d is slow\n" % rank for rank in range(line_count))
    stretch = lines * (3 * 2**20 // len(lines))
    content = b"".join(stretch + b"step %d\n" % step for step in range(4))
    with open_bytes(saved(COMPRESSORS["zst"](content))) as file:
        assert file.read() == content
    bomb = saved(COMPRESSORS["zst"](2 * stretch))
    with pytest.raises(InputError, match="same lines in a row"), open_bytes(bomb) as file:
        file.read(1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (zip_of({"a": b"1", "b": b"2"}), "holds several files"),
        (tar_of({"a": b"1", "b": b"2"}), "holds several files"),
        (zip_of({}), "empty archive"),
        (random.Random(0).randbytes(999), "is binary"),
        (b"[" * 101 + b"]" * 101, "nested too deeply"),
        (b'{"a":' * 5000 + b"1" + b"}" * 5000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_refusal_names_its_cause(data, cause, saved):
    with pytest.raises(InputError, match=cause):
        read_json(saved(data))


def test_the_limits_of_depth_and_of_layers(saved):
    data = b"[" * 100 + b"]" * 100
    for _ in range(4):
        data = gzip.compress(data)
    assert read_json(saved(data))
    with pytest.raises(InputError, match="more than 4 layers of compression"):
        read_json(saved(gzip.compress(data)))


def test_an_archive_is_unpacked_inside_its_own_folder_which_is_removed(saved, tmp_path):
    names = ["../up.log", f"{tmp_path}/absolute.log", "a\\windows.log"]
    path = saved(tar_of(dict.fromkeys(names, b"text") | {"weights.pt": bytes(99)}, ""))
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("link.log")
        link.type, link.linkname = tarfile.SYMTYPE, str(path)
        archive.addfile(link)
    unpacked = archives.unpack(path)
    folder = unpacked.folder
    found = {file.name for file in folder.rglob("*.*") if not file.is_dir()}
    assert found == {"up.log", "absolute.log", "windows.log"}
    assert (list(tmp_path.iterdir()), list(folder.parent.iterdir())) == ([path], [folder])
    assert display_name(folder / "a" / "windows.log") == f"{path}/a/windows.log"
    del unpacked
    gc.collect()
    assert not folder.parent.exists()


@pytest.mark.parametrize("pack", [zip_of, tar_of])
@pytest.mark.parametrize("limit", ["MOST_FILES", "MAX_BYTES"])
def test_an_archive_past_a_limit_is_refused(pack, limit, saved, monkeypatch):
    monkeypatch.setattr(archives, limit, 2)
    with pytest.raises(InputError, match="over the limit"):
        archives.unpack(saved(pack(dict.fromkeys("abc", b"1"))))


def test_a_workbook_gives_its_cells_as_they_are_shown(saved):
    rows = [
        ["at", "took", "mfu", "labelled", "note"],
        [],
        [datetime(2025, 3, 4, 5, 6, 7), timedelta(hours=26), 0.413, 41.3, "a, b"],
    ]

    def change(workbook):
        workbook["runs"]["C3"].number_format = "0.0%"
        workbook["runs"]["D3"].number_format = '0.0"%"'
        workbook["old"].sheet_state = "hidden"

    data = workbook_of({"cover": [["Our runs"]], "old": rows, "runs": rows}, change)
    assert read_text(saved(data)).splitlines()[1:] == [
        "",
        '2025-03-04 05:06:07,93600.0s,41.3%,41.3,"a, b"',
    ]


def test_a_formula_gives_its_saved_value_or_says_that_it_has_none(saved):
    data = workbook_of({"runs": [["a", "b"], [1, "=2*3"]]})
    assert read_text(saved(data)) == "a,b\n1,formula with no saved value\n"
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    parts[sheet] = re.sub(rb"</f>.*?</c>", b"</f><v>6</v></c>", parts[sheet])
    assert read_text(saved(zip_of(parts))) == "a,b\n1,6\n"


def test_the_gap_before_a_stray_cell_is_shortened(saved):
    data = workbook_of({"runs": [["a", "b"], [1, 2]]}, lambda book: book["runs"].cell(10**6, 1, 7))
    assert read_text(saved(data)) == "a,b\n1,2\n" + "\n" * 1000 + "7\n"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("seed", range(20))
def test_utf8_that_is_appended_is_read_wherever_a_piece_ends(seed, encoding, saved, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(file_opening, "_PIECE_BYTES", draw.randrange(64, 200))
    # In UTF-16, these have the bytes of ASCII text and of a line feed.
    lines = [f"step {n} took 2.5 s\n" for n in range(30)] + ["\u2550" * 20 + "\n", "\u4e0a\u4f20\n"]
    first = "".join([*lines[:9], *draw.sample(lines, 20)])
    appended = "caf\xe9\n" + "".join(lines[: draw.randrange(1, 30)])
    assert read_text(saved(first.encode(encoding))) == first
    assert read_text(saved(first.encode(encoding) + appended.encode())) == first + appended


def test_a_workbook_that_is_ambiguous_or_too_large_is_refused(saved, monkeypatch):
    path = saved(workbook_of(dict.fromkeys(("bf16", "fp8"), (("a", "b"), (1, 2)))))
    with pytest.raises(InputError, match="several sheets: 'bf16', 'fp8'"):
        read_text(path)
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_MIB", 0)
    with pytest.raises(InputError, match="over the limit"):
        read_text(path)

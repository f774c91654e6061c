"""Opening inputs, and finding the header of a small table."""

import gzip
import io
import sys
from pathlib import Path

import pytest

from flopsight.core import files
from flopsight.core.errors import InputError


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("piped", [False, True])
def test_text_is_read_from_a_file_a_gzip_or_a_pipe(compress, piped, tmp_path, monkeypatch):
    data = compress("\ufeffa\r\nb\r".encode())
    (tmp_path / "input").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
    assert files.read_text(Path("-") if piped else tmp_path / "input") == "a\nb\n"
    assert not sys.stdin.closed


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(b"[1, 2]")[:-6], "gzip that is cut off or damaged. Copy it again"),
        (gzip.compress(b" " * 2000), "over the limit"),
        (None, "cannot read .*: No such file"),
    ],
    ids=["cut", "large", "missing"],
)
def test_a_file_that_cannot_be_read_whole_is_refused(data, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    if data:
        (tmp_path / "input").write_bytes(data)
    with pytest.raises(InputError, match=message):
        files.read_json(tmp_path / "input")


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_header_may_follow_a_title_and_span_lines(delimiter, tmp_path):
    text = 'Our GPUs\n,,\nID,"Memory\n(GB)",Note\na,80,\n,,\nb,,new\n'
    (tmp_path / "table").write_text(text.replace(",", delimiter))
    assert files.read_table(tmp_path / "table", ("id", "memory_gb")) == [
        (5, {"id": "a", "memory_gb": "80"}),
        (7, {"id": "b", "note": "new"}),
    ]

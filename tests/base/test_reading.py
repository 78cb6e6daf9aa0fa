import pytest

from upswing.base.errors import DataError
from upswing.base.reading import read_text

TEXT = "caf\u00e9 \u20ac5\nsecond line\n"


def read(folder, data, **options):
    (folder / "file").write_bytes(data)
    return read_text(folder / "file", **{"max_bytes": 1000} | options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_give_the_same_text(tmp_path, encoding, ending):
    assert read(tmp_path, TEXT.replace("\n", ending).encode(encoding)) == TEXT


def test_another_encoding_can_be_named(tmp_path):
    assert read(tmp_path, "\u65e5\u672c".encode("shift-jis"), encoding="shift-jis") == "\u65e5\u672c"


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b" \n", {}, "is empty"),
        (b"PK\x03\x04 sheet", {}, "is a binary file"),
        (b"a" * 1001, {}, "larger than the limit"),
        (TEXT.encode() + b"\xff", {}, "line 3, is not utf-8"),
        (b"a", {"encoding": "klingon"}, "not an encoding"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, data, options, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, data, **options)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in tmp_path / "missing", tmp_path:
        with pytest.raises(DataError, match="Cannot read"):
            read_text(path, max_bytes=2**20)


@pytest.mark.parametrize(
    "data", [b"one line\x00\nand two more\n\n", b"one lin\x00e\nand two more\n\n", b"a lone\x00 line"]
)
def test_a_stray_zero_in_utf8_is_not_taken_for_utf16(tmp_path, data):
    assert len(data) % 2 == 0
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(DataError, match="binary"):
        read_text(tmp_path / "file", max_bytes=100)

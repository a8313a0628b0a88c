"""The encodings and the error classes of CSV files."""

import codecs

import pytest

from wsinorm.errors import MissingColumnError, TableError
from wsinorm.io.csv_io import read_sheet, read_table

TEXT = "path;name\r\na.svs;Zoë"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
    ],
    ids=["utf-8", "utf-8-bom", "utf-16-le-bom", "utf-16-be-bom", "utf-16-le"],
)
def test_unicode_encodings_give_same_rows(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content)
    assert read_table(tmp_path / "a.csv", ["path"], ["name"]) == [{"path": "a.svs", "name": "Zoë"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sheet_is_serialized_in_its_original_encoding(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(TEXT.encode(encoding))
    assert read_sheet(tmp_path / "a.csv", ["path"], ["name"]).to_bytes() == f"{TEXT}\r\n".encode(encoding)


@pytest.mark.parametrize(
    ("content", "error_class"),
    [
        (b"", MissingColumnError),
        (b"name\na\n", MissingColumnError),
        (b"path,path\na.svs,b.svs\n", TableError),
        (b'path\n"a.svs\n', TableError),
        (b"path\n\xff\n", TableError),
        (bytes(64), TableError),
    ],
)
def test_only_absent_header_raises_missing_column_error(tmp_path, content, error_class):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(TableError) as raised:
        read_sheet(tmp_path / "a.csv", ["path"])
    assert raised.type is error_class

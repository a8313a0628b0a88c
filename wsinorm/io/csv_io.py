"""CSV files that are edited by hand or in a spreadsheet."""

import csv
import difflib
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from wsinorm.errors import MissingColumnError, TableError
from wsinorm.io import storage

OPTION_PREFIX = "wsinorm_"
_DELIMITERS = ",;\t|"
#: The first bytes of a ZIP archive (.xlsx, .ods) and of an OLE file (.xls).
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
#: Text that a spreadsheet reads as a number, a date, a time or a boolean.
_SPREADSHEET_VALUE = re.compile(
    rf"(?=.*\d)[$€£(]?([\d\s.,:/+-]|(?<=\d)e(?=[\d+-])|{_MONTH})+(%|\)|[ap]m?)?|true|false", re.IGNORECASE
)
#: Spreadsheets save these integers unchanged. Longer ones get an exponent.
_STABLE_INTEGER = re.compile(r"0|[1-9]\d{0,10}")
#: How `encode_cell` writes a byte of a file name that is not UTF-8.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")
_FILE_NAME_OR_PATH = re.compile(r"\w\.[a-zA-Z]\w{2,6}$|^\S*[/\\]\S*$")
#: Appended before parsing. It becomes the last row, or the end of a cell whose quote is never closed.
_SENTINEL = "\n\N{SYMBOL FOR END OF TEXT}"
#: An unknown column name with at least this similarity to an option column is treated as a misspelling.
_MISSPELLING_CUTOFF = 0.85


class Row(dict[str, str]):
    """Cells by lower-case column name, without surrounding whitespace."""

    line_number: int


class Sheet(NamedTuple):
    """The unmodified cells of a CSV file, with the delimiter and the encoding to write them back."""

    delimiter: str
    #: The rows above the header.
    preamble_rows: list[list[str]]
    header: list[str]
    #: The line number and the cells of each row below the header.
    numbered_rows: list[tuple[int, list[str]]]
    encoding: str = "utf-8"

    @property
    def columns(self) -> list[str]:
        """The column names, in lower case and without surrounding whitespace."""
        return _normalize_header(self.header)

    def to_bytes(self) -> bytes:
        """Return the content of the CSV file."""
        stream = io.StringIO()
        writer = csv.writer(stream, delimiter=self.delimiter)
        writer.writerows(self.preamble_rows)
        writer.writerow(self.header)
        writer.writerows(cells for _, cells in self.numbered_rows)
        return stream.getvalue().encode(self.encoding, "backslashreplace")


class _HeaderCandidate(NamedTuple):
    """The header under one delimiter. The fields are in order of priority, so the greatest candidate is the best."""

    known_column_count: int
    column_count: int
    is_comma: bool
    delimiter: str
    row_index: int


def read_sheet(path: storage.PathOrUrl, required: Sequence[str], optional: Sequence[str] = ()) -> Sheet:
    """Read a CSV file, whose header is the first row that names every `required` column.

    Raise `MissingColumnError` if there is no such row, and `TableError` if the file is malformed.
    """
    text, encoding = _read_text(path)
    header = _find_header(path, text, required, optional)
    numbered_rows = list(_parse_rows(path, text, header.delimiter))
    sheet = Sheet(
        delimiter=header.delimiter,
        preamble_rows=[cells for _, cells in numbered_rows[: header.row_index]],
        header=numbered_rows[header.row_index][1],
        numbered_rows=numbered_rows[header.row_index + 1 : -1],  # The last row is the sentinel.
        encoding=encoding,
    )
    _check_unique_columns(path, sheet.columns, [*required, *optional])
    key_index = sheet.columns.index(required[0])
    for line_number, cells in numbered_rows[header.row_index :]:
        if any(_has_unclosed_quote(cell, header.delimiter, key_index) for cell in cells if "\n" in cell):
            raise TableError(f"{path}: a quote on line {line_number} is not closed. Close it, or delete it.")
    return sheet


def _read_text(path: storage.PathOrUrl) -> tuple[str, str]:
    """Return a file's text and its encoding, which is UTF-8 unless its first bytes indicate UTF-16 or UTF-32."""
    content = storage.read_bytes(path)
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise TableError(f"{path}: expected a CSV file, got a workbook. Save it as 'CSV UTF-8'.")
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise TableError(f"{path}: line {line_number} is not UTF-8 text. Save the file as 'CSV UTF-8'.") from error
    if "\0" in text:
        raise TableError(f"{path}: this is not text, or it is damaged. Save the file as 'CSV UTF-8'.")
    return text, encoding


def _find_header(
    path: storage.PathOrUrl, text: str, required: Sequence[str], optional: Sequence[str]
) -> _HeaderCandidate:
    """Select the delimiter that splits the header into the most known columns, and then into the most columns."""
    known_columns = {*required, *optional}
    candidates = []
    for delimiter in _DELIMITERS:
        for row_index, (_, cells) in enumerate(_parse_rows(path, text, delimiter)):
            columns = _normalize_header(cells)
            if set(required) <= set(columns):
                known_count = len(known_columns.intersection(columns))
                candidates.append(_HeaderCandidate(known_count, len(columns), delimiter == ",", delimiter, row_index))
                break
    if not candidates:
        names = " and ".join(map(repr, required))
        raise MissingColumnError(f"{path}: no line names the column {names}. Add a header line.")
    return max(candidates)


def _normalize_header(cells: Iterable[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _parse_rows(path: storage.PathOrUrl, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each row, including the sentinel."""
    reader = csv.reader(io.StringIO(text + _SENTINEL, newline=None), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise TableError(f"{path}: line {line_number} is not CSV, or a quote on it is not closed ({error}).") from error


def _check_unique_columns(path: storage.PathOrUrl, columns: Sequence[str], names: Iterable[str]) -> None:
    for name in names:
        if columns.count(name) > 1:
            raise TableError(f"{path}: two columns are named {name!r}. Rename one.")


def _has_unclosed_quote(cell: str, delimiter: str, key_index: int) -> bool:
    """Return whether a multiline cell contains the rows that follow it.

    A comment may have several lines, but none of them has a file name or a path in the column at `key_index`.
    """
    if cell.endswith(_SENTINEL):
        return True
    for line in cell.split("\n")[1:]:
        fields = line.split(delimiter)
        if len(fields) > key_index and _FILE_NAME_OR_PATH.search(fields[key_index].strip(' "')):
            return True
    return False


def read_table(
    path: storage.PathOrUrl, required: Sequence[str], optional: Sequence[str] = (), repeatable: Sequence[str] = ()
) -> list[Row]:
    """Return the rows of a CSV file, without blank rows and repetitions of the header.

    An absent `optional` column reads as "". So does a `repeatable` column, which may also occur several times. A
    column that starts with "wsinorm_", ignoring spaces and punctuation, must be one of `optional`.
    """
    sheet = read_sheet(path, required, optional)
    header = sheet.columns
    columns = [_resolve_option_column(path, name, optional) for name in header]
    _check_unique_columns(path, columns, optional)
    rows = []
    for line_number, raw_cells in sheet.numbered_rows:
        cells = [cell.strip() for cell in raw_cells]
        if not any(cells) or _normalize_header(cells) == header:
            continue
        if any(cells[len(columns) :]):
            raise TableError(
                f"{path}: line {line_number} has more cells than the header ({len(cells)}, expected {len(columns)}). "
                "Quote a cell that contains a comma."
            )
        cells_by_column = dict(zip(columns, cells, strict=False))
        row = Row({name: cells_by_column.get(name, "") for name in (*required, *optional, *repeatable)})
        row.line_number = line_number
        for name in required:
            if not row[name]:
                raise TableError(f"{path}: line {line_number} has no {name}. Enter one, or delete the line.")
        rows.append(row)
    return rows


def _resolve_option_column(path: storage.PathOrUrl, name: str, known_columns: Sequence[str]) -> str:
    """Return the option column that `name` spells, or `name` itself if it is a user-defined column."""
    options = [column for column in known_columns if column.startswith(OPTION_PREFIX)]
    options_by_letters = {_strip_punctuation(column): column for column in options}
    letters = _strip_punctuation(name)
    if letters in options_by_letters:
        return options_by_letters[letters]
    prefix = _strip_punctuation(OPTION_PREFIX)
    has_prefix = letters.startswith(prefix) and letters != prefix
    is_misspelled = difflib.get_close_matches(letters, options_by_letters, cutoff=_MISSPELLING_CUTOFF)
    if name in known_columns or not (has_prefix or is_misspelled):
        return name
    remedy = f"Choose from {', '.join(options)}." if options else f"This table takes no {OPTION_PREFIX} column."
    raise TableError(f"{path}: there is no column {name!r}. {remedy}")


def _strip_punctuation(text: str) -> str:
    return re.sub(r"[\W_]", "", text)


def serialize_table(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """Return the `columns` of `rows` as a comma-separated UTF-8 file. A missing value is an empty cell."""
    header = [encode_cell(name) for name in columns]
    numbered_rows = []
    for line_number, row in enumerate(rows, start=2):
        numbered_rows.append((line_number, [encode_cell(row.get(name)) for name in columns]))
    return Sheet(",", [], header, numbered_rows).to_bytes()


def encode_cell(value: object) -> str:
    """Return `value` as a cell. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value)
    text = value.encode(errors="backslashreplace").decode()
    return f"'{text}" if _is_formula(text) else text


def decode_cell(cell: str) -> str:
    """Invert `encode_cell` and `protect_text`."""
    text = _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), cell)
    unquoted = text.removeprefix("'")
    is_protected = _is_formula(unquoted) or _SPREADSHEET_VALUE.fullmatch(unquoted)
    return unquoted if is_protected else text


def is_coercible(text: str) -> bool:
    """Return whether a spreadsheet may save `text` as another value, such as "007" as 7, or "3-4" as a date."""
    return bool(_SPREADSHEET_VALUE.fullmatch(text)) and not _STABLE_INTEGER.fullmatch(text)


def protect_text(text: str) -> str:
    """Add a leading apostrophe to text that a spreadsheet would convert. `decode_cell` removes it."""
    return f"'{text}" if is_coercible(text) and not _is_formula(text) else text


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(_FORMULA_PREFIXES)

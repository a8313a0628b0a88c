"""The files behind a cohort's summary: summary.csv, and one small file for each failure.

This module only reads and writes them. `summary.py` decides what they say.
"""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import xxhash

from wsinorm.errors import MissingColumnError, OverwriteError
from wsinorm.io import storage
from wsinorm.io.csv_io import Sheet, decode_cell, encode_cell, read_sheet

SUMMARY_FILE = "summary.csv"
FAILURES_DIRECTORY = ".wsinorm-failures"
STATUSES = ("done", "outdated", "failed", "unfinished", "pending", "missing")


class SummaryRow(NamedTuple):
    """One slide's row. The field names are the CSV columns, and `name` is relative to the output directory."""

    name: str
    status: str = "pending"
    cause: str | None = None
    flags: str = ""
    seconds: float | str | None = None
    input: str | None = None
    stain_set: str | None = None


#: The columns that a summary of any version has.
_REQUIRED_COLUMNS = ("name", "status", "cause", "flags", "seconds", "input")


class Failure(NamedTuple):
    """The last failure of one output's job. It is stored as a JSON array, in field order."""

    name: str
    input: str | None
    cause: str
    #: The hash of the metadata of the complete output that existed then, if any. A different output ends the failure.
    metadata_hash: str | None = None
    #: "outdated" if the run requested something other than that output, and was not allowed to replace it.
    status: str = "failed"


class SummaryTable:
    """summary.csv. Every call reads the file again, and a user's own columns and rows are preserved."""

    def __init__(self, directory: str) -> None:
        self.path = f"{directory}/{SUMMARY_FILE}"

    def load_rows(self) -> dict[str, SummaryRow]:
        """Return the slides' rows by name. Raise OverwriteError if the file is not a summary."""
        sheet = self._load_sheet()
        column_indices = _get_column_indices(sheet)
        rows = {}
        for _, cells in sheet.numbered_rows:
            row = SummaryRow._make(decode_cell(cells[index]) for index in column_indices)
            if row.status in STATUSES:  # Any other row is the user's.
                rows[row.name] = row
        return rows

    def update_rows(self, rows: Iterable[SummaryRow]) -> bool:
        """Insert or replace `rows`, and return whether the file has changed."""
        sheet = self._load_sheet()
        original_bytes = sheet.to_bytes()
        column_indices = _get_column_indices(sheet)
        name_index = column_indices[0]
        lines_by_name: dict[str, list[list[str]]] = defaultdict(list)
        for _, cells in sheet.numbered_rows:
            lines_by_name[cells[name_index].strip()].append(cells)
        was_sorted = list(lines_by_name) == sorted(lines_by_name)

        for row in rows:
            lines = lines_by_name[encode_cell(row.name).strip()]
            if not lines:
                new_cells = [""] * len(sheet.header)
                lines.append(new_cells)
                sheet.numbered_rows.append((0, new_cells))
            for cells in lines:
                for index, value in zip(column_indices, row, strict=True):
                    cells[index] = encode_cell(value)
        if was_sorted:  # Otherwise the user has chosen the order.
            sheet.numbered_rows.sort(key=lambda numbered_row: numbered_row[1][name_index].strip())

        updated_bytes = sheet.to_bytes()
        if updated_bytes == original_bytes:
            return False
        storage.write_bytes(self.path, updated_bytes)
        return True

    def delete_rows(self, names: Collection[str]) -> set[str]:
        """Delete the rows of `names` that have no value in a user's column, and return the deleted names."""
        sheet = self._load_sheet()
        column_indices = _get_column_indices(sheet)
        deleted_names = set()
        kept_rows = []
        for line_number, cells in sheet.numbered_rows:
            name = decode_cell(cells[column_indices[0]])
            is_annotated = any(cell for index, cell in enumerate(cells) if index not in column_indices)
            if name in names and not is_annotated:
                deleted_names.add(name)
            else:
                kept_rows.append((line_number, cells))
        if deleted_names:
            storage.write_bytes(self.path, sheet._replace(numbered_rows=kept_rows).to_bytes())
        return deleted_names

    def load_names(self) -> set[str]:
        """Return the names of all rows, including those whose status the user has edited."""
        sheet = self._load_sheet()
        name_index = _get_column_indices(sheet)[0]
        return {decode_cell(cells[name_index]) for _, cells in sheet.numbered_rows}

    def _load_sheet(self) -> Sheet:
        """Return the file without blank rows, and with each row padded to the width of the header."""
        if not storage.exists(self.path):
            return Sheet(",", [], list(SummaryRow._fields), [])
        try:
            sheet = read_sheet(self.path, _REQUIRED_COLUMNS, ["stain_set"])
        except MissingColumnError, IsADirectoryError:
            raise OverwriteError(
                f"{self.path}: this is not a summary of wsinorm's. Move it, or write elsewhere."
            ) from None
        if "stain_set" not in sheet.columns:
            # A row may have more cells than the header, and those must not end up in the new column.
            width = max([len(sheet.header), *(len(cells) for _, cells in sheet.numbered_rows)])
            sheet = sheet._replace(header=[*sheet.header, *[""] * (width - len(sheet.header)), "stain_set"])
        column_count = len(sheet.header)
        rows = [(0, cells + [""] * (column_count - len(cells))) for _, cells in sheet.numbered_rows if any(cells)]
        return sheet._replace(numbered_rows=rows)


class FailureStore:
    """One file for each failed output, so that concurrent runs never write the same file."""

    def __init__(self, directory: str) -> None:
        self._directory = f"{directory}/{FAILURES_DIRECTORY}"
        #: Listed once, so that a successful job needs no request to find that it has no failure to delete.
        self._initial_files = set(storage.list_directory(self._directory))

    def save_failure(self, failure: Failure) -> None:
        """Store `failure`, in place of any earlier one for the same output."""
        storage.make_directory(self._directory)
        storage.write_bytes(f"{self._directory}/{_hash_name(failure.name)}", json.dumps(failure).encode())

    def delete_failure(self, name: str) -> None:
        """Delete the failure that an earlier run has stored for the output `name`, if there is one."""
        file_name = _hash_name(name)
        if file_name in self._initial_files:
            storage.remove_file(f"{self._directory}/{file_name}")
            storage.remove_empty_directories(self._directory)

    def load_failures(self, names: Iterable[str]) -> dict[str, Failure]:
        """Return the stored failures of the outputs in `names`, by name."""
        file_names = set(storage.list_directory(self._directory))
        failures = {}
        for name in names:
            file_name = _hash_name(name)
            if file_name in file_names:
                with suppress(OSError):  # Another run may have deleted it.
                    failures[name] = _parse_failure(storage.read_bytes(f"{self._directory}/{file_name}"), name)
        return failures


def _get_column_indices(sheet: Sheet) -> list[int]:
    """Return the index in `sheet` of each field of SummaryRow."""
    return [sheet.columns.index(column) for column in SummaryRow._fields]


def _parse_failure(data: bytes, name: str) -> Failure:
    with suppress(ValueError, TypeError):
        failure = Failure(*json.loads(data))
        if failure.name == name:
            return failure
    return Failure(name, None, data.decode(errors="replace"))  # Version 0.1.0 stored only the cause.


def _hash_name(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(f"/{name}"))

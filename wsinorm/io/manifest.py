"""Manifests: CSV files that list slides, with their output names and per-row options."""

import os
from collections.abc import Sequence

from wsinorm.errors import TableError
from wsinorm.io import storage
from wsinorm.io.csv_io import OPTION_PREFIX, Row, decode_cell, is_coercible, read_table
from wsinorm.io.discovery import SlideInput
from wsinorm.io.file_types import get_slide_stem
from wsinorm.io.urls import Url

#: The options that a row can override. Each has a column with the prefix "wsinorm_".
ROW_OPTIONS = ("stains", "reference", "source", "control")
#: Lists the columns of a row from whose URL `inspect` has removed a query or a password.
REDACTED_COLUMN = "wsinorm_redacted"
_SCENE_COLUMN = "wsinorm_scene"
#: A row with one of `_INSPECTION_STATUSES` in this column comes from the slides.csv of an inspection.
_STATUS_COLUMN = "status"
_INSPECTION_STATUSES = ("sound", "doubtful", "refused")


def read_manifest(manifest: storage.PathOrUrl) -> list[SlideInput]:
    """Return the input of each row. Relative paths start at the manifest's directory."""
    return [slide_input for slide_input, _ in read_manifest_rows(manifest)]


def read_manifest_rows(
    manifest: storage.PathOrUrl, columns: Sequence[str] = (), allow_redacted: bool = False
) -> list[tuple[SlideInput, Row]]:
    """Return each row's input and its cells, including `columns`. Relative paths start at the manifest's directory.

    A URL that `inspect` has redacted raises `TableError`. A caller that does not read it sets `allow_redacted`.
    """
    manifest_path = storage.normalize_path(manifest)
    option_columns = [OPTION_PREFIX + option for option in ROW_OPTIONS]
    optional_columns = ["name", *option_columns, _SCENE_COLUMN, REDACTED_COLUMN, *columns]
    rows = read_table(manifest_path, ["path"], optional_columns, repeatable=[_STATUS_COLUMN])
    if not rows:
        raise TableError(f"{manifest_path}: the manifest lists no slide.")
    if not allow_redacted:
        for row in rows:
            _check_urls_restored(manifest_path, row)
    return [(_parse_row(manifest_path, row), row) for row in rows]


def _parse_row(manifest_path: str, row: Row) -> SlideInput:
    path = _resolve_path(manifest_path, row["path"])
    overrides = []
    for option in ROW_OPTIONS:
        cell = row[OPTION_PREFIX + option]
        if cell:
            overrides.append((option, _parse_option(manifest_path, option, cell)))
    name = _parse_name(manifest_path, row, path)
    return SlideInput(path, name, row_overrides=tuple(overrides), scene=_parse_scene(manifest_path, row))


def _parse_option(manifest_path: str, option: str, cell: str) -> str:
    """Return the name of a stain set or of a built-in reference unchanged, and any other value as a resolved path."""
    if option == "stains":
        return cell
    path = _resolve_path(manifest_path, cell)
    is_builtin_reference = option == "reference" and cell.isalpha() and not os.path.exists(path)
    return cell if is_builtin_reference else path


def _resolve_path(manifest_path: str, cell: str) -> str:
    if storage.is_url(cell):
        return storage.normalize_path(cell)
    if isinstance(manifest_path, Url) and not os.path.isabs(cell):
        return manifest_path.get_parent().join_path(decode_cell(cell).replace("\\", "/"))
    path = os.path.join(os.path.dirname(manifest_path), os.path.expanduser(decode_cell(cell)))
    if not os.path.exists(path):
        path = path.replace("\\", "/")  # The manifest may have been written on Windows.
    return storage.normalize_path(path)


def _parse_name(manifest_path: str, row: Row, slide_path: str) -> str:
    default_name = get_slide_stem(slide_path)
    name = decode_cell(row["name"]) or default_name
    if name.startswith(".") or any(character in "/\\" or character < " " for character in name):
        raise TableError(
            f"{manifest_path}: the name {name!r} on line {row.line_number} cannot be a file's name. "
            "Remove any leading dot, slash or control character."
        )
    is_from_inspection = row[_STATUS_COLUMN] in _INSPECTION_STATUSES
    is_unquoted_change = name == row["name"] and name != default_name
    is_number_or_date = is_coercible(name) or name.isdecimal()
    if is_from_inspection and is_unquoted_change and is_number_or_date and is_coercible(default_name):
        raise TableError(
            f"{manifest_path}: the name {name!r} on line {row.line_number} looks like a spreadsheet's conversion of "
            f"{default_name!r}. Clear the cell to use the file's name, or start it with an apostrophe to keep it."
        )
    return name


def _parse_scene(manifest_path: str, row: Row) -> int | None:
    text = row[_SCENE_COLUMN].removesuffix(".0")
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise TableError(
            f"{manifest_path}: the scene on line {row.line_number} must be an integer of at least 1, got {text!r}."
        )
    return int(text)


def _check_urls_restored(manifest_path: str, row: Row) -> None:
    """Reject a URL that is still redacted. Without its query, it may address another slide or another version."""
    for column in row[REDACTED_COLUMN].split():
        cell = row.get(column, "")
        if storage.is_url(cell) and not Url(cell).has_secret:
            raise TableError(
                f"{manifest_path}: the {column} on line {row.line_number} lacks the query or password that it was "
                f"inspected with, which is never stored. Enter the complete URL, or clear {REDACTED_COLUMN} if none "
                "is needed."
            )

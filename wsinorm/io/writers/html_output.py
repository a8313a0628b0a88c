"""Output directories that hold an HTML page and its tables.

The page ends with a comment that lists the digests of the tables. It proves to a later run that wsinorm wrote them.
"""

import codecs
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from wsinorm.errors import OutputError
from wsinorm.io import storage
from wsinorm.io.writers.overwrite_policy import InputPaths, check_overwrite, create_content_check, make_output_directory

INDEX_PAGE_NAME = "index.html"
_MAX_PREVIOUS_DIGESTS = 64
_DIGEST_COMMENT = re.compile(rb"<!-- tables: ([0-9a-f ]*) -->")


def check_html_directory(
    directory: str, table_names: Iterable[str], overwrite: bool, input_paths: InputPaths | None = None
) -> None:
    """Raise `OutputError`, before any work is done, if the page or a table cannot or must not be written."""
    if directory.lower().endswith((".csv", ".html")) or os.path.isfile(directory):
        raise OutputError(f"{directory}: the output must be a directory, for a page and its tables, not a file.")
    _check_overwrites(directory, table_names, overwrite, input_paths)
    if storage.is_url(directory):
        return
    candidates = (Path(directory), *Path(directory).parents)
    existing_ancestor = next(path for path in candidates if path.exists())
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        raise OutputError(f"{directory}: {existing_ancestor} is not a writable directory. Choose another output.")


def write_html_directory(directory: str, html: str, tables: Mapping[str, bytes], overwrite: bool) -> None:
    """Write `html` as the index page, and then `tables`, which maps file names to their content."""
    previous_digests = _check_overwrites(directory, tables, overwrite, None)
    # The previous tables stay listed, since the run may be interrupted before it has replaced them all.
    digests = previous_digests[-_MAX_PREVIOUS_DIGESTS:]
    digests += [xxhash.xxh3_64_hexdigest(data) for data in tables.values()]
    page = f"{html}<!-- tables: {' '.join(digests)} -->\n"

    make_output_directory(directory)
    storage.write_bytes(f"{directory}/{INDEX_PAGE_NAME}", page.encode(errors="backslashreplace"))
    for name, data in tables.items():
        storage.write_bytes(f"{directory}/{name}", data)


def _check_overwrites(
    directory: str, table_names: Iterable[str], overwrite: bool, input_paths: InputPaths | None
) -> list[str]:
    """Apply the overwrite policy to the page and the tables. Return the digests that an existing page lists."""
    page_path = f"{directory}/{INDEX_PAGE_NAME}"
    check_overwrite(page_path, overwrite, input_paths, create_content_check(lambda data: b"<footer>wsinorm " in data))
    page_exists = storage.exists(page_path)
    digest_comment = _DIGEST_COMMENT.search(storage.read_bytes(page_path)) if page_exists else None
    digests = digest_comment[1].decode().split() if digest_comment else []

    def is_owned_table(data: bytes) -> bool:
        if page_exists and not digest_comment:  # Version 0.1.0 wrote no digests.
            return data.removeprefix(codecs.BOM_UTF8).startswith(b"method,")
        return xxhash.xxh3_64_hexdigest(data) in digests

    for name in table_names:
        check_overwrite(f"{directory}/{name}", overwrite, input_paths, create_content_check(is_owned_table))
    return digests

"""Versioning and validation of stored JSON documents: profiles, output metadata and model headers."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from wsinorm.errors import UnsupportedInputError

#: For each kind of document, the version that this release writes. Output metadata is stored as kind "record".
CURRENT_VERSIONS = {"profile": 3, "record": 3, "model": 1}

#: Converts a document of one version to the next version.
type Migration = Callable[[dict[str, Any]], dict[str, Any]]


class _VersionField(msgspec.Struct):
    version: float


def create_header(kind: str) -> dict[str, Any]:
    """Return the fields with which a document of this kind begins."""
    return {"format": f"wsinorm-{kind}", "version": CURRENT_VERSIONS[kind]}


def parse_json(data: bytes | str) -> Any:
    """Parse JSON. Raise `msgspec.ValidationError` if it is malformed, as `read_document` does for invalid fields."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise msgspec.ValidationError(f"it is not valid JSON: {error}") from error


def read_document[Schema](
    kind: str, document: Any, schema: type[Schema], migrations: Mapping[int, Migration] | None = None
) -> Schema:
    """Migrate parsed JSON to the current version, and convert it to `schema`.

    `migrations` maps a version to the function that upgrades it. A version without an entry needs no change.
    Raise `msgspec.ValidationError` for a damaged document, since only the caller knows the remedy.
    """
    version = msgspec.convert(document, _VersionField).version
    current_version = CURRENT_VERSIONS[kind]
    if version not in range(1, current_version + 1):
        raise UnsupportedInputError(
            f"the {kind} has version {version:g}, but this wsinorm reads up to {current_version}. Upgrade wsinorm."
        )
    for old_version in range(int(version), current_version):
        if migrations and old_version in migrations:
            document = migrations[old_version](document)
    return msgspec.convert(document, schema)

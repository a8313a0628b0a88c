"""Conversion between the engine's objects and the JSON values that output metadata stores.

`OutputMetadata` belongs to `io`, which does not know the `Profile` class. Profiles are therefore serialized and parsed
in this module, and nowhere else in the engine.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from wsinorm.engine.auto_stains import get_stain_set_name
from wsinorm.errors import InvalidArgumentError
from wsinorm.executors.base import Executor
from wsinorm.io import storage
from wsinorm.io.file_types import get_slide_stem
from wsinorm.io.identity import ByteRange, InputSnapshot, SegmentHasher, hash_ranges
from wsinorm.io.urls import Url
from wsinorm.io.writers.layout import Layout
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.sink import Encoding
from wsinorm.methods.profile import EMPTY_HISTOGRAM_FIELDS, Profile
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import FitSettings


def create_output_metadata(
    signature: dict[str, Any],
    encoding: Encoding,
    layout: Layout,
    source: Profile | None,
    reference: Profile | None,
    diagnostics: dict[str, Any],
    include_histograms: bool,
) -> OutputMetadata:
    """Return the metadata of a new output, with no input description and no blocks."""
    return OutputMetadata(
        job=signature | {"input": {}},
        encoding=encoding,
        layout=layout,
        source=_serialize_profile(source, include_histograms),
        reference=_serialize_profile(reference, include_histograms),
        diagnosis=diagnostics,
    )


def parse_source_profile(metadata: OutputMetadata) -> Profile | None:
    """Return the source profile that `metadata` stores, if there is one."""
    return Profile.from_dict(metadata.source) if metadata.source else None


def parse_reference_profile(metadata: OutputMetadata) -> Profile | None:
    """Return the reference profile that `metadata` stores, if there is one."""
    return Profile.from_dict(metadata.reference) if metadata.reference else None


def parse_stain_set(metadata: OutputMetadata) -> str | None:
    """Return the name of the stain set that the output was made with, or None if its job modeled no stain."""
    settings = metadata.job["settings"]
    if settings.get("method") in (None, IDENTITY_METHOD):
        return None
    with suppress(InvalidArgumentError):  # One edited output must not stop its cohort's summary.
        return get_stain_set_name(FitSettings(stains=settings.get("stains")))
    return None


def describe_input(input_path: str, snapshot: InputSnapshot, output_path: str, executor: Executor) -> dict[str, Any]:
    """Return what the output metadata stores about an input, which `executor` reads in full for its digest."""
    identity = snapshot.compute_identity(True, create_segment_hasher(executor))
    description: dict[str, Any] = {"identity": asdict(identity)}
    if _is_named_after_input(output_path, input_path):
        description["name"] = storage.get_file_name(input_path)
    if isinstance(input_path, Url) and input_path.has_secret:
        description["has_secret_url"] = True
    return description


def create_segment_hasher(executor: Executor) -> SegmentHasher:
    """Return a function that hashes an input's segments as tasks of `executor`."""

    def hash_segments(segments: Sequence[Sequence[ByteRange]]) -> list[bytes]:
        results = executor.map_unordered("digest", _hash_segment, (), enumerate(segments))
        digests = {index: digest for (index, _), digest in results}
        return [digests[index] for index in range(len(segments))]

    return hash_segments


def _serialize_profile(profile: Profile | None, include_histograms: bool) -> dict[str, Any] | None:
    if profile is None:
        return None
    document = profile.to_dict()
    if not include_histograms:
        document.update(EMPTY_HISTOGRAM_FIELDS)
    return document


def _hash_segment(indexed_segment: tuple[int, Sequence[ByteRange]]) -> bytes:
    _, byte_ranges = indexed_segment
    return hash_ranges(byte_ranges)


def _is_named_after_input(output_path: str, input_path: str) -> bool:
    pattern = rf"{re.escape(get_slide_stem(input_path))}(-scene-\d+)?"
    return re.fullmatch(pattern, get_slide_stem(output_path)) is not None

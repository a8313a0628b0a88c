"""What a cohort's output directory stores besides its outputs and its summary.

reference.json, reference-STAINS.json
    The reference of each stain set, which also names the method.
reference-DIGEST.json
    A reference that `overwrite` has replaced. Outputs that still have it are outdated.
.wsinorm-state/
    Small files: verified copies of inputs, outputs that chose their own reference, and each manifest's rows.
"""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import xxhash

from wsinorm.engine.auto_stains import get_fitted_stain_set
from wsinorm.engine.output_metadata import parse_reference_profile
from wsinorm.errors import OverwriteError, WsinormError
from wsinorm.io import storage
from wsinorm.io.identity import InputSnapshot
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.methods.profile import Profile

STATE_DIRECTORY = ".wsinorm-state"
MODEL_FORMAT = "wsinorm-model-reference"
_SUPERSEDED_NAME = re.compile(r"reference-([0-9a-f]{16})\.json")


@lru_cache(maxsize=256)
def compute_reference_digest(profile: Profile) -> str:
    """Return a digest of the colors that `profile` gives as a reference, ignoring its control and `survey`."""
    return replace(profile, fitted_with=profile.settings, dab_gain=1.0).digest


@dataclass(frozen=True)
class DirectoryReference:
    """What decides the colors of one stain set: a reference profile, or a learned model."""

    profile: Profile | None = None
    model_sha256: str | None = None

    @staticmethod
    def from_job(task: str, profile: Profile | None, settings: dict[str, Any]) -> DirectoryReference | None:
        """Return the reference that a job uses, or None for a task other than normalizing."""
        if task != "normalize":
            return None
        if profile:
            return DirectoryReference(profile)
        return DirectoryReference(model_sha256=settings["model"]["sha256"]) if "model" in settings else None

    @staticmethod
    def from_metadata(metadata: OutputMetadata) -> DirectoryReference | None:
        """Return the reference that an output was written with."""
        profile = parse_reference_profile(metadata)
        return DirectoryReference.from_job(metadata.job["task"], profile, metadata.job["settings"])

    @property
    def stain_set(self) -> str:
        """The name of the stain set that the reference applies to. A model and the method "none" count as H&E."""
        return get_fitted_stain_set(self.profile) or "he"

    @property
    def digest(self) -> str:
        """A hash of the colors that the reference gives."""
        return compute_reference_digest(self.profile) if self.profile else str(self.model_sha256)[:16]

    def format_description(self) -> str:
        """Return a phrase that identifies the reference in a message."""
        return f"{self.profile.method} and reference {self.digest}" if self.profile else f"the model {self.digest}"

    def to_bytes(self) -> bytes:
        """Return the content of the reference file."""
        if self.profile:
            return replace(self.profile, dab_gain=1.0).to_json().encode()
        return json.dumps({"format": MODEL_FORMAT, "sha256": self.model_sha256}).encode()


@dataclass(frozen=True)
class CohortDirectory:
    """An output directory's stored state. It is pickled with tasks.

    The superseded references are listed once, so create a new instance to see later changes.
    """

    path: str
    #: Whether verified inputs are cached here. A dry run, a report and `verify` only read.
    is_writable: bool = False

    def get_reference_path(self, stain_set: str) -> str:
        """Return the path of the reference file for `stain_set`."""
        return storage.join_path(self.path, "reference.json" if stain_set == "he" else f"reference-{stain_set}.json")

    def load_reference(self, stain_set: str) -> DirectoryReference | None:
        """Return the stored reference for `stain_set`, if there is one."""
        path = self.get_reference_path(stain_set)
        try:
            data = storage.read_bytes(path)
        except FileNotFoundError, NotADirectoryError:
            return None
        if not data.strip(b"\0"):  # A kill or a power cut interrupted its creation.
            return None
        with suppress(ValueError, LookupError, TypeError):
            document = json.loads(data)
            if document["format"] == MODEL_FORMAT:
                return DirectoryReference(model_sha256=document["sha256"])
        try:
            return DirectoryReference(Profile.load(path))
        except WsinormError as error:
            raise OverwriteError(
                f"{path}: the output directory keeps its reference at this path, but the file is not a valid profile. "
                "Restore it, move it, or write elsewhere."
            ) from error

    def create_reference(self, reference: DirectoryReference) -> DirectoryReference:
        """Store `reference` unless a concurrent run has stored one, and return the one that is stored."""
        path = self.get_reference_path(reference.stain_set)
        try:
            storage.create_new_file(path, reference.to_bytes())
        except FileExistsError:
            stored = self.load_reference(reference.stain_set)
            if stored:
                return stored
            storage.write_bytes(path, reference.to_bytes())
        return reference

    def replace_reference(self, reference: DirectoryReference, superseded: Iterable[DirectoryReference]) -> None:
        """Store `reference`, after keeping a copy of each of `superseded`."""
        for previous in superseded:
            storage.write_bytes(storage.join_path(self.path, f"reference-{previous.digest}.json"), previous.to_bytes())
        storage.write_bytes(self.get_reference_path(reference.stain_set), reference.to_bytes())

    def has_superseded(self, metadata: OutputMetadata, output: str) -> bool:
        """Return whether `output` followed this directory's reference, and `overwrite` has since replaced that."""
        if not self._superseded_digests:
            return False
        reference = DirectoryReference.from_metadata(metadata)
        if reference is None or reference.digest not in self._superseded_digests:
            return False
        current = self.load_reference(reference.stain_set)
        return current is not None and current.digest != reference.digest and not self.has_own_reference(output)

    def has_own_reference(self, output: str) -> bool:
        """Return whether `output` is exempt from this directory's reference."""
        return storage.exists(self._get_own_reference_path(output))

    def mark_own_reference(self, output: str) -> None:
        """Exempt a finished output from this directory's reference."""
        self._write_state(self._get_own_reference_path(output), b"")

    def unmark_own_references(self, outputs: Iterable[str]) -> None:
        """End the exemption of `outputs`. Call this before writing them, so that a kill leaves none exempt."""
        state_files = set(storage.list_directory(storage.join_path(self.path, STATE_DIRECTORY)))
        if not state_files:
            return
        for output in outputs:
            path = self._get_own_reference_path(output)
            if os.path.basename(path) in state_files:
                storage.remove_file(path)

    def is_input_verified(self, snapshot: InputSnapshot, content_key: str | None) -> bool:
        """Return whether a run has found that an input with these attributes has this content."""
        return snapshot.attributes is not None and storage.exists(self._get_input_path(snapshot, content_key))

    def mark_input_verified(self, snapshot: InputSnapshot, content_key: str | None) -> None:
        """Cache that an input with the attributes of `snapshot` has this content."""
        if self.is_writable and snapshot.attributes:
            with suppress(OSError):  # It is only a cache.
                self._write_state(self._get_input_path(snapshot, content_key), b"")

    def load_manifest_names(self, manifest: str) -> set[str]:
        """Return the names of the outputs that the last run with this manifest listed."""
        with suppress(FileNotFoundError, ValueError):
            return set(json.loads(storage.read_bytes(self._get_state_path("manifest", manifest))))
        return set()

    def save_manifest_names(self, manifest: str, names: Iterable[str]) -> None:
        """Store the names of the outputs that `manifest` lists."""
        self._write_state(self._get_state_path("manifest", manifest), json.dumps(sorted(names)).encode())

    @cached_property
    def _superseded_digests(self) -> set[str]:
        matches = map(_SUPERSEDED_NAME.fullmatch, storage.list_directory(self.path))
        return {match[1] for match in matches if match}

    def _get_own_reference_path(self, output: str) -> str:
        return self._get_state_path("own-reference", output.removeprefix(f"{self.path}/"))

    def _get_input_path(self, snapshot: InputSnapshot, content_key: str | None) -> str:
        return self._get_state_path("input", f"{snapshot.attributes} {content_key}")

    def _get_state_path(self, kind: str, key: str) -> str:
        return storage.join_path(self.path, f"{STATE_DIRECTORY}/{kind}-{xxhash.xxh3_128_hexdigest(os.fsencode(key))}")

    def _write_state(self, path: str, data: bytes) -> None:
        storage.make_directory(storage.join_path(self.path, STATE_DIRECTORY))
        storage.write_bytes(path, data, durable=False)

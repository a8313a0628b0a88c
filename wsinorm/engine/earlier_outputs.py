"""Pairing outputs with their sources, where a directory holds both."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from wsinorm.errors import WsinormError
from wsinorm.io import storage
from wsinorm.io.discovery import SlideInput, find_inputs
from wsinorm.io.identity import InputSnapshot
from wsinorm.io.writers import formats
from wsinorm.io.writers.metadata import OutputMetadata


class SourceIndex:
    """Finds the likely sources of an output among some slides, reading only a sample of each candidate."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = list(paths)
        self._paths_by_name: dict[str, list[str]] = defaultdict(list)
        for path in self._paths:
            self._paths_by_name[storage.get_file_name(path)].append(path)

    def find_by_name(self, metadata: OutputMetadata) -> list[str]:
        """Return the paths with the file name that `metadata` stores. A renamed output stores none."""
        return self._paths_by_name.get(metadata.input_name or "", [])

    def find_by_content(self, metadata: OutputMetadata) -> list[str]:
        """Return the paths whose size and sampled bytes match the input identity in `metadata`."""
        identity = metadata.input_identity
        if identity is None:
            return []
        paths = []
        for snapshot in self._snapshots_by_size.get(identity.size, ()):
            with suppress(WsinormError, OSError):
                if snapshot.matches_sample(identity):
                    paths.append(snapshot.path)
        return paths

    @cached_property
    def _snapshots_by_size(self) -> dict[int, list[InputSnapshot]]:
        snapshots = defaultdict(list)
        for path in self._paths:
            with suppress(WsinormError, OSError):
                snapshot = InputSnapshot.from_path(path)
                snapshots[snapshot.size].append(snapshot)
        return snapshots


def try_load_output_metadata(path: str) -> OutputMetadata | None:
    """Return the metadata of the file at `path`, if wsinorm wrote that file."""
    with suppress(WsinormError, OSError):
        if formats.infer_format(path) and not storage.is_http_url(path):
            return formats.load_output_metadata(path)
    return None


def find_previous_outputs(inputs: Sequence[SlideInput], named_paths: Collection[str] = ()) -> list[str]:
    """Return the outputs whose sources are among `inputs` too. Those in `named_paths` are meant to be read."""
    if len(inputs) <= 1:
        return []
    metadata_by_path = {
        item.path: try_load_output_metadata(item.path) for item in inputs if item.path not in named_paths
    }
    outputs = {path: metadata for path, metadata in metadata_by_path.items() if metadata}
    all_inputs = SourceIndex(item.path for item in inputs)
    previous_outputs = []
    for path, metadata in outputs.items():
        # An output may have its source's name, and so may another output of that source.
        same_name_paths = [
            other
            for other in all_inputs.find_by_name(metadata)
            if other not in outputs or outputs[other].input_name != metadata.input_name
        ]
        if same_name_paths or all_inputs.find_by_content(metadata):
            previous_outputs.append(path)
    return previous_outputs


def find_source_slides(path: storage.PathOrUrl) -> list[str]:
    """Return the slides under `path`, without the outputs that were made from them."""
    inputs = find_inputs([path])
    previous_outputs = set(find_previous_outputs(inputs))
    return [item.path for item in inputs if item.path not in previous_outputs]

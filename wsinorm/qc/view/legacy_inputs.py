"""Recognizing the input of an output from version 0.2.0 or earlier, so that the viewer can pair the two.

Those versions stored only a fingerprint of the files' names, sizes and mtimes.
"""

import os

import xxhash

from wsinorm.io import storage
from wsinorm.io.file_types import is_zarr
from wsinorm.io.identity import InputSnapshot
from wsinorm.io.writers.metadata import OutputMetadata


def _compute_fingerprint(snapshot: InputSnapshot) -> str:
    """Return the hash of the files' names, sizes and versions that version 0.2.0 stored for an input."""
    path = snapshot.path
    files = sorted(snapshot.files, key=lambda file: file.path)
    if not storage.is_url(path):
        if not (os.path.isdir(path) or path.lower().endswith((".mrxs", ".dcm"))):
            files = [file for file in files if file.path == path]
        names = [os.path.basename(file.path) for file in files]
    elif not is_zarr(path):
        names = [storage.get_file_name(path)]
    elif storage.is_http_url(path):
        files = [file for file in files if file.key in (".zattrs", "zarr.json")][:1]
        names = [file.key for file in files]
    else:
        names = [file.path.partition("://")[2] for file in files]
    attributes = [(name, file.size, file.version) for name, file in zip(names, files, strict=True)]
    return str(xxhash.xxh3_64_hexdigest(ascii(attributes).encode()))


def matches_fingerprint(snapshot: InputSnapshot, metadata: OutputMetadata) -> bool:
    """Return whether `snapshot` has the fingerprint that `metadata` stores."""
    return bool(metadata.job["input"].get("fingerprint") == _compute_fingerprint(snapshot))

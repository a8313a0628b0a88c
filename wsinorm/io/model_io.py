"""The file format of trained models: safetensors arrays with a JSON header. Loading one executes no code."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from wsinorm.errors import ModelError, WsinormError, prefix_errors
from wsinorm.io import schema, storage

#: The only metadata entry, since safetensors writes several entries in no fixed order.
METADATA_KEY = "wsinorm"
#: A safetensors file starts with the length of its JSON header, as a little-endian integer of this many bytes.
_LENGTH_FIELD_BYTES = 8
_MAX_DETAIL_LENGTH = 200
#: What decoding a model, or building an object from one, raises if a part is missing or has the wrong shape.
_DAMAGED_MODEL_ERRORS = (
    safetensors.SafetensorError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _MetadataEntry(msgspec.Struct):
    kind: str
    header: dict[str, Any]
    sha256: str


class ModelFile(NamedTuple):
    """The content of a model file. `kind` names the model's purpose, and `header` is any JSON object."""

    kind: str
    header: Mapping[str, Any]
    arrays: Mapping[str, NDArray[Any]]

    @property
    def checksum(self) -> str:
        """The SHA-256 digest of the whole model. It detects corruption, and identifies the model."""
        names = sorted(self.arrays)
        array_specs = [(name, self.arrays[name].dtype.str, self.arrays[name].shape) for name in names]
        digest = hashlib.sha256(json.dumps([self.kind, self.header, array_specs], sort_keys=True).encode())
        for name in names:
            digest.update(self.arrays[name].tobytes())
        return digest.hexdigest()


def encode_model(model: ModelFile) -> bytes:
    """Serialize `model`. Equal models give equal bytes."""
    # safetensors copies an array's buffer regardless of its strides.
    arrays = {name: np.asarray(array, order="C") for name, array in model.arrays.items()}
    # JSON converts keys to strings, which changes their sort order and so the checksum.
    header = json.loads(json.dumps(model.header))
    entry = {
        "version": schema.CURRENT_VERSIONS["model"],
        "kind": model.kind,
        "header": header,
        "sha256": ModelFile(model.kind, header, arrays).checksum,
    }
    return safetensors.numpy.save(arrays, {METADATA_KEY: json.dumps(entry, sort_keys=True)})


def is_model_file(data: bytes) -> bool:
    """Return whether `data` starts like a safetensors file: with a length field, and then a JSON object."""
    return data[_LENGTH_FIELD_BYTES : _LENGTH_FIELD_BYTES + 2] == b'{"'


def decode_model(data: bytes, *kinds: str) -> ModelFile:
    """Deserialize a model. If any `kinds` are given, raise `ModelError` unless it has one of them."""
    if not is_model_file(data):
        raise ModelError("this is not a wsinorm model. Pass a model file that wsinorm trained.")
    with translate_model_errors():
        arrays = safetensors.numpy.load(data)
        metadata = _parse_safetensors_metadata(data)
        if METADATA_KEY not in metadata:
            raise ModelError("these are another program's weights. Pass a model file that wsinorm trained.")
        entry = schema.read_document("model", schema.parse_json(metadata[METADATA_KEY]), _MetadataEntry)
        model = ModelFile(entry.kind, entry.header, arrays)
        if model.checksum != entry.sha256:
            raise ValueError("its checksum does not match")
    if kinds and model.kind not in kinds:
        expected_kinds = " or ".join(map(repr, kinds))
        raise ModelError(f"this model's kind is {model.kind!r}, expected {expected_kinds}.")
    return model


def _parse_safetensors_metadata(data: bytes) -> dict[str, str]:
    """Return the metadata entries, which safetensors itself reads only from a file on disk."""
    header_length = int.from_bytes(data[:_LENGTH_FIELD_BYTES], "little")
    header = json.loads(data[_LENGTH_FIELD_BYTES : _LENGTH_FIELD_BYTES + header_length])
    return header.get("__metadata__") or {}


@contextmanager
def translate_model_errors() -> Iterator[None]:
    """Raise `ModelError` if code that builds an object from a `ModelFile` finds a missing or malformed part."""
    try:
        yield
    except WsinormError:
        raise
    except _DAMAGED_MODEL_ERRORS as error:
        if isinstance(error, KeyError):
            detail = f"it has no {error}"
        else:
            detail = " ".join(str(error).split())[:_MAX_DETAIL_LENGTH]
        raise ModelError(f"the model is damaged ({detail}). Copy the file again, or train the model again.") from error


def save_model(model: ModelFile, path: storage.PathOrUrl) -> None:
    """Write `model` to a path or URL, replacing any file there. The caller applies the overwrite policy."""
    storage.write_bytes(path, encode_model(model))


def load_model(path: storage.PathOrUrl, *kinds: str) -> ModelFile:
    """Read a model from a path or URL. If any `kinds` are given, raise `ModelError` unless it has one of them."""
    with prefix_errors(path):
        return decode_model(storage.read_bytes(path), *kinds)

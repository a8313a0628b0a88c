"""Load a model file, and apply it to an image or, as a transform of the engine, to a slide."""

import logging
import os
import socket
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wsinorm._utils.geometry import Region
from wsinorm.color.pixels import Pixels, UInt8Array, convert_to_pixels
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import (
    InputNotFoundError,
    MissingDependencyError,
    ModelError,
    UnsupportedInputError,
    prefix_errors,
)
from wsinorm.io import model_io, storage
from wsinorm.io.readers.slide import ArraySlide
from wsinorm.learned.lut import DISTILLED_KIND, DistilledModel
from wsinorm.learned.network import NETWORK_KIND, Network, WindowLayout

logger = logging.getLogger(__name__)

MAX_MODEL_BYTES = 1 << 30
#: A zip archive, as `torch.save` writes it, and pickle protocols 2 to 5.
PICKLE_SIGNATURES = (b"PK\3\4", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def check_dependencies(*package_names: str) -> None:
    """Raise MissingDependencyError if any of these packages of the `learned` extra is not installed."""
    missing_names = [name for name in package_names if find_spec(name) is None]
    if missing_names:
        raise MissingDependencyError(
            f"networks need {' and '.join(missing_names)}. In wsinorm's clone, run: pip install '.[learned]'"
        )


def load_model(path: storage.PathOrUrl) -> Network | DistilledModel:
    """Load a trained network, a distilled model or an ONNX file, as identified by its content.

    No code in the file is executed.
    """
    model_path = storage.normalize_path(path)
    with prefix_errors(model_path):
        data = _read_model_bytes(model_path)
        header = None
        if model_io.is_model_file(data):
            model_file = model_io.decode_model(data, NETWORK_KIND, DISTILLED_KIND)
            header = model_file.header
            with model_io.translate_model_errors():
                if model_file.kind == DISTILLED_KIND:
                    return DistilledModel(model_file.arrays["shifts"], header)
                data = model_file.arrays["onnx"].tobytes()
        elif data.startswith(PICKLE_SIGNATURES):
            raise ModelError("this is a pickle or a zip archive, and loading it could run code. Export it to ONNX.")
        check_dependencies("onnx", "onnxruntime")
        return Network(data, os.path.dirname(model_path), header)


def apply_model(model: Network | DistilledModel, image: ArrayLike) -> UInt8Array:
    """Normalize one image of shape (height, width, 3 or 4), and return uint8 of shape (height, width, 3).

    The result equals that for a slide with the same pixels, except that the image is never resampled.
    """
    pixels = convert_to_pixels(image)
    if pixels.rgb.ndim != 3:
        raise UnsupportedInputError(f"expected one image of shape (height, width, 3), got shape {np.shape(image)}.")
    if isinstance(model, Network):
        _check_receptive_field(model)
    slide = ArraySlide(pixels)
    out = np.empty(pixels.rgb.shape, np.uint8)
    model.transform_region(slide.read, slide.size.region, out)
    return out


@dataclass(frozen=True)
class LearnedNormalizer(Transform):
    """The transform that applies a model. It pickles without the weights, which each process loads once."""

    path: str
    checksum: str
    method: str
    #: None for a distilled model, which maps single pixels and so needs no pixel size.
    window_layout: WindowLayout | None = None

    @staticmethod
    def load(path: storage.PathOrUrl) -> LearnedNormalizer:
        """Validate the model at `path`, and return its transform."""
        model_path = storage.normalize_path(path)
        model = load_model(model_path)
        method = model.header.get("method", "onnx")
        if isinstance(model, DistilledModel):
            return LearnedNormalizer(model_path, model.checksum, method)

        with prefix_errors(model_path):
            _check_receptive_field(model)
        layout = model.window_layout
        logger.debug("%s: receptive radius %s px, %s", model_path, model.receptive_radius, layout)
        # This halo contains every window whose core overlaps a block.
        halo = (layout.window_size + layout.core_size) // 2
        is_trained_by_wsinorm = "method" in model.header
        return LearnedNormalizer(
            model_path,
            model.checksum,
            method,
            layout,
            halo=halo,
            mpp=model.mpp,
            requires_mpp=model.mpp is not None or is_trained_by_wsinorm,
        )

    @override
    def get_settings(self) -> dict[str, Any]:
        kind = DISTILLED_KIND if self.window_layout is None else NETWORK_KIND
        return {"model": {"kind": kind, "method": self.method, "sha256": self.checksum}}

    @override
    def apply(self, pixels: Pixels, region: Region, out: NDArray[Any]) -> None:
        padded_region = region.pad(self.halo)

        def read_region(subregion: Region) -> Pixels:
            return pixels.crop(*subregion.get_slices_within(padded_region))

        with prefix_errors(self.path):
            model = _load_cached_model(self.path, self.checksum, self.window_layout)
            model.transform_region(read_region, region, out)


def _read_model_bytes(path: str) -> bytes:
    if not storage.exists(path) or os.path.isdir(path):
        raise InputNotFoundError(f"there is no such file on {socket.gethostname()}. Check the path.")
    if not storage.is_url(path):
        byte_count = os.path.getsize(path)
        if byte_count > MAX_MODEL_BYTES:
            raise ModelError(f"a model file must be at most 1 GiB, got {byte_count:,} bytes. Check the path.")
    return storage.read_bytes(path)


def _check_receptive_field(network: Network) -> None:
    """Raise ModelError if no overlap between windows would prevent seams."""
    if network.receptive_radius is None:
        raise ModelError(
            "the network's output depends on distant pixels of its window, as with instance normalization, so it "
            "would leave seams. Export it with fixed statistics, or distil it with `wsinorm train` or "
            "`wsinorm.learned.distil`."
        )


@lru_cache(maxsize=2)
def _load_cached_model(path: str, checksum: str, window_layout: WindowLayout | None) -> Network | DistilledModel:
    model = load_model(path)
    if model.checksum != checksum:
        raise ModelError("the model file changed while it was in use. Run the command again.")
    if isinstance(model, Network) and window_layout is not None:
        # Measuring the receptive radius again on another CPU could give another layout.
        model.window_layout = window_layout
    return model

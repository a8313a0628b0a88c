"""Run an RGB-to-RGB ONNX network over any region, in overlapping windows on a grid that is fixed in the slide."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, ceil_div
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.errors import ModelError
from wsinorm.io.readers.slide import PLAUSIBLE_MPP
from wsinorm.methods.phantom import draw_phantom

NETWORK_KIND = "network"
#: The core size of a window, in pixels, if the network accepts any input size.
DEFAULT_CORE_SIZE = 256
#: The size of the test image that measures the receptive radius, if the network accepts any input size.
PROBE_IMAGE_SIZE = 512
MIN_FIXED_SIZE = 64
MAX_FIXED_SIZE = 2048
#: Windows are a multiple of this apart, since a strided network is equivariant only to such shifts.
WINDOW_ALIGNMENT = 32
#: A smaller change, in 8-bit units, cannot be visible as a seam.
MIN_VISIBLE_CHANGE = 0.5
#: The values of the ONNX metadata entry `range`.
VALUE_RANGES = {"0,1": (0.0, 1.0), "-1,1": (-1.0, 1.0), "0,255": (0.0, 255.0)}
INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class WindowLayout(NamedTuple):
    """The size of the network's square input, and of the central part of its output that is kept, in pixels."""

    window_size: int
    core_size: int


class Network:
    """An ONNX network in ONNX Runtime. It is thread-safe.

    Parameters
    ----------
    data : bytes
        The serialized ONNX model.
    directory : str
        The directory that holds its external weights, if it has any.
    header : mapping, optional
        The header that training recorded. A user's ONNX file has none.
    """

    def __init__(self, data: bytes, directory: str, header: Mapping[str, Any] | None = None) -> None:
        import onnx
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The engine parallelizes over blocks.
        options.log_severity_level = 4  # Fatal errors only.
        with _translate_onnx_errors("this is neither a wsinorm model nor a valid ONNX network"):
            model = onnx.load_model_from_string(data)
            onnx.load_external_data_for_model(model, directory)  # This reads nothing outside `directory`.
            data = model.SerializeToString()
            self._session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        self.checksum = hashlib.sha256(data).hexdigest()
        self._read_signature()

        metadata = {entry.key: entry.value.replace(" ", "") for entry in model.metadata_props}
        if "range" in metadata:
            self.value_range = metadata["range"]
        elif self._dtype is np.uint8:
            self.value_range = "0,255"
        elif any(node.op_type == "Tanh" and self._output_name in node.output for node in model.graph.node):
            self.value_range = "-1,1"
        else:
            self.value_range = "0,1"
        if self.value_range not in VALUE_RANGES:
            raise ModelError(
                f"the metadata entry `range` must be {' or '.join(VALUE_RANGES)}, got {self.value_range!r}."
            )
        self.header = dict(header or {"mpp": metadata.get("mpp")})
        self.mpp = _parse_mpp(self.header["mpp"])

    @cached_property
    def receptive_radius(self) -> int | None:
        """The measured distance in pixels over which the input visibly affects the output.

        It is None if it is so large that no overlap between windows would prevent seams.
        """
        size = self._fixed_size or PROBE_IMAGE_SIZE
        image = draw_phantom(size).image
        baseline = self._run_window(image)
        self._check_output_resembles_input(image, baseline)

        # Replace a band along each edge in turn: with black, with white, and twice with its negative.
        band_height = size // 4
        radius = 0
        for rotation_count in range(4):
            perturbed = image.copy()
            band = np.rot90(perturbed, rotation_count)[:band_height]
            if rotation_count == 0:
                band[...] = 0
            elif rotation_count == 1:
                band[...] = 255
            else:
                band[...] = 255 - band
            change = np.rot90(np.abs(self._run_window(perturbed) - baseline), rotation_count)
            affected_rows = np.flatnonzero(change[band_height:].max(axis=(1, 2)) > MIN_VISIBLE_CHANGE)
            radius = max(radius, int(affected_rows.max(initial=-1)) + 1)

        min_core_size = max(size // 4, WINDOW_ALIGNMENT)
        return radius if size - 2 * radius >= min_core_size else None

    @cached_property
    def window_layout(self) -> WindowLayout:
        """The layout whose margin covers the receptive radius."""
        radius = self.receptive_radius or 0
        if self._fixed_size:
            core_size = (self._fixed_size - 2 * radius) // WINDOW_ALIGNMENT * WINDOW_ALIGNMENT
            return WindowLayout(self._fixed_size, core_size)
        core_size = DEFAULT_CORE_SIZE if radius <= WINDOW_ALIGNMENT else 2 * DEFAULT_CORE_SIZE
        overlap = ceil_div(2 * radius, WINDOW_ALIGNMENT) * WINDOW_ALIGNMENT
        return WindowLayout(core_size + overlap, core_size)

    def transform_region(self, read_region: Callable[[Region], Pixels], region: Region, out: UInt8Array) -> None:
        """Write the result for `region` to `out`, of shape (height, width, 3). Unscanned pixels become white.

        A pixel always comes from the same position in the same window, whichever region contains it.
        """
        window_size, core_size = self.window_layout
        margin = (window_size - core_size) // 2
        for core in region.iter_tiles(core_size):
            window = Region(core.x - margin, core.y - margin, window_size, window_size)
            overlap = core.intersect(region)
            window_slices = overlap.get_slices_within(window)
            target = out[overlap.get_slices_within(region)]
            pixels = read_region(window)
            is_unscanned = None if pixels.alpha is None else pixels.alpha[window_slices] == 0
            if is_unscanned is None or not is_unscanned.all():
                result = self._run_window(_pad_by_reflection(pixels))
                target[...] = np.rint(result[window_slices].clip(0, 255))
            if is_unscanned is not None:
                target[is_unscanned] = 255

    def _read_signature(self) -> None:
        """Validate the network's input and output, and store their names, dtype, channel axis and any fixed size."""
        inputs = self._session.get_inputs()
        outputs = self._session.get_outputs()
        shape = inputs[0].shape if len(inputs) == len(outputs) == 1 else []
        if len(shape) != 4 or 3 not in (shape[1], shape[3]) or inputs[0].type not in INPUT_DTYPES:
            description = ", ".join(f"{argument.type} {argument.shape}" for argument in inputs) or "no input"
            raise ModelError(
                f"the network takes {description} and has {len(outputs)} output(s). Export it with one input "
                "and one output, each an RGB image (1, 3, height, width) or (1, height, width, 3) in float32."
            )
        self._input_name = inputs[0].name
        self._output_name = outputs[0].name
        self._dtype = INPUT_DTYPES[inputs[0].type]

        is_channels_first = shape[1] == 3
        self._channel_axis = 0 if is_channels_first else 2
        spatial_shape = shape[2:] if is_channels_first else shape[1:3]
        fixed_sizes = {size for size in spatial_shape if isinstance(size, int)}
        if len(fixed_sizes) > 1 or not all(MIN_FIXED_SIZE <= size <= MAX_FIXED_SIZE for size in fixed_sizes):
            raise ModelError(
                f"the network accepts only the shape {shape}. Export it with a dynamic height and width, or for a "
                f"square of {MIN_FIXED_SIZE} to {MAX_FIXED_SIZE} px."
            )
        self._fixed_size = fixed_sizes.pop() if fixed_sizes else None

    def _run_window(self, rgb: UInt8Array) -> NDArray[np.float32]:
        """Run the network on `rgb`, of shape (size, size, 3). The result has that shape, in unrounded 8-bit units."""
        low, high = VALUE_RANGES[self.value_range]
        batch = np.moveaxis(rgb, 2, self._channel_axis)[None]
        values = batch * np.float32((high - low) / 255) + np.float32(low)
        with _translate_onnx_errors(f"the network fails on an input of shape {values.shape}"):
            [result] = self._session.run(None, {self._input_name: values.astype(self._dtype, order="C")})
        if np.shape(result) != values.shape:
            raise ModelError(
                f"the network's output must have its input's shape {values.shape}, got {np.shape(result)}."
            )
        if not np.isfinite(result).all():
            raise ModelError("the network returns values that are not finite. Train or export it again.")
        image = np.moveaxis(result[0], self._channel_axis, 2).astype(np.float32)
        return (image - low) * (255 / (high - low))

    def _check_output_resembles_input(self, image: UInt8Array, result: NDArray[np.float32]) -> None:
        """Detect a wrong value range, or a network for another task. Both arrays are (size, size, 3) in 8-bit units."""
        input_gray = image.mean(axis=2).ravel()
        output_gray = result.clip(0, 255).mean(axis=2).ravel()
        out_of_range_fraction = np.mean((result < -64) | (result > 320))
        if (
            out_of_range_fraction > 0.05
            or output_gray.mean() < 64
            or output_gray.std() < 2
            or np.corrcoef(input_gray, output_gray)[0, 1] < 0.3
        ):
            raise ModelError(
                f"with values in the range {self.value_range}, the network's output does not resemble its input. "
                f"If it expects another range, set `range` in its ONNX metadata to {' or '.join(VALUE_RANGES)}."
            )


@contextmanager
def _translate_onnx_errors(description: str) -> Iterator[None]:
    """Raise the errors of protobuf, onnx and onnxruntime as a ModelError that starts with `description`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # These libraries' exceptions have no narrower base class.
        detail = " ".join(str(error).split())[:300]
        raise ModelError(f"{description} ({detail}). Copy or export the model again.") from error


def _pad_by_reflection(pixels: Pixels) -> UInt8Array:
    """Return a square window as (size, size, 3), with its scanned area reflected past the slide's edge.

    White padding would look like a tissue boundary to the network.
    """
    if pixels.alpha is None:
        return pixels.rgb
    size = len(pixels.rgb)
    scanned_rows = np.flatnonzero(pixels.alpha.any(axis=1))
    scanned_columns = np.flatnonzero(pixels.alpha.any(axis=0))
    top, bottom = scanned_rows[0], scanned_rows[-1] + 1
    left, right = scanned_columns[0], scanned_columns[-1] + 1
    scanned = pixels.crop(slice(top, bottom), slice(left, right)).composite_over((255, 255, 255))
    return np.pad(scanned, ((top, size - bottom), (left, size - right), (0, 0)), "symmetric")


def _parse_mpp(value: str | float | None) -> float | None:
    if value is None:
        return None
    try:
        mpp = float(value)
    except ValueError:
        mpp = math.nan
    min_mpp, max_mpp = PLAUSIBLE_MPP
    if not min_mpp <= mpp <= max_mpp:
        raise ModelError(
            f"the metadata entry `mpp` must be between {min_mpp:g} and {max_mpp:g} micrometers per pixel, "
            f"got {value!r}."
        )
    return mpp

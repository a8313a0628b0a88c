"""The codecs of TIFF tiles, and the selection of JPEG settings that preserve a slide's colors."""

import io
import logging
import re
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any, Literal, Protocol, override

import numpy as np
import simplejpeg
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from PIL import Image

from wsinorm.color.lab import rgb_to_lab
from wsinorm.color.pixels import UInt8Array
from wsinorm.io.readers.decoders import BASELINE_FRAME_MARKER, iterate_jpeg_segments
from wsinorm.io.writers.sink import Encoding

logger = logging.getLogger(__name__)

#: From this JPEG quality on, chroma is not subsampled.
FULL_CHROMA_QUALITY = 90
#: The mean CIE76 error that JPEG may add to the sampled tissue. The documented limit for the whole slide is 3.
MAX_MEAN_DELTA_E = 2.75
#: The quantization steps that are tried, from the smallest files to the highest fidelity.
QUANTIZATION_STEPS = range(14, 5, -1)
#: The error is measured on one tissue pixel in this many.
_ERROR_SAMPLE_STRIDE = 7

_DCT_BLOCK_SIZE = 8
_RESTART_INTERVAL_MARKER = 0xDD
_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")
#: Values of Pillow's `streamtype` option.
_TABLES_ONLY_STREAM = 1
_IMAGE_ONLY_STREAM = 2


class TileCodec(Protocol):
    """Compresses and decompresses the tiles of a TIFF."""

    def encode(self, pixels: UInt8Array, tile_size: int) -> list[bytes]:
        """Split (height, width, channels) `pixels` into square tiles, and compress each, in row-major order."""

    def decode(self, data: bytes, tile_size: int) -> UInt8Array:
        """Decompress one tile to shape (tile_size, tile_size, channels)."""

    def get_tiff_options(self) -> dict[str, Any]:
        """Return the arguments of `tifffile.TiffWriter.write` that describe this compression."""


@dataclass(frozen=True)
class LosslessCodec(TileCodec):
    """Horizontal differencing (TIFF predictor 2), then LZW or Deflate.

    New outputs use LZW, because cuCIM crashes on Deflate with a predictor. Deflate serves to verify, resume and repair
    the outputs that were written with it.
    """

    compression: Literal["deflate", "lzw"]

    @override
    def encode(self, pixels: UInt8Array, tile_size: int) -> list[bytes]:
        import imagecodecs

        tiles = _iter_tiles(pixels, tile_size)
        differences = (imagecodecs.delta_encode(np.ascontiguousarray(tile), axis=-2) for tile in tiles)
        if self.compression == "lzw":
            return [bytes(imagecodecs.lzw_encode(tile)) for tile in differences]
        return [bytes(imagecodecs.deflate_encode(tile, level=1)) for tile in differences]

    @override
    def decode(self, data: bytes, tile_size: int) -> UInt8Array:
        import imagecodecs

        decompress = imagecodecs.lzw_decode if self.compression == "lzw" else imagecodecs.deflate_decode
        differences = np.frombuffer(decompress(data), np.uint8).reshape(tile_size, tile_size, -1)
        return differences.cumsum(axis=1, dtype=np.uint8)

    @override
    def get_tiff_options(self) -> dict[str, Any]:
        return {"compression": "lzw" if self.compression == "lzw" else "adobe_deflate", "predictor": 2}


@dataclass(frozen=True)
class JpegCodec(TileCodec):
    """JPEG with the standard quantization tables, which are designed for photographs. It takes RGB or RGBX."""

    quality: int

    @override
    def encode(self, pixels: UInt8Array, tile_size: int) -> list[bytes]:
        colorspace = "RGBX" if pixels.shape[2] == 4 else "RGB"
        subsampling = "444" if self.quality >= FULL_CHROMA_QUALITY else "420"
        return [
            simplejpeg.encode_jpeg(tile, self.quality, colorspace, subsampling, fastdct=False)
            for tile in _iter_tiles(pixels, tile_size)
        ]

    @override
    def decode(self, data: bytes, tile_size: int) -> UInt8Array:
        return simplejpeg.decode_jpeg(data)

    @override
    def get_tiff_options(self) -> dict[str, Any]:
        if self.quality < FULL_CHROMA_QUALITY:
            return {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (2, 2)}
        # Bio-Formats converts the colors twice if the YCbCrSubSampling tag says that chroma is at full resolution.
        # Without that tag, all readers follow the JPEG data. tifffile omits it only for RGB, so the sink later
        # corrects the PhotometricInterpretation tag.
        return {"compression": "jpeg", "photometric": "rgb", "compressionargs": {"outcolorspace": "rgb"}}


@dataclass(frozen=True)
class FlatJpegCodec(TileCodec):
    """JPEG without chroma subsampling, and with one quantization step for all frequencies. It takes RGBX.

    Stained tissue has high-frequency chroma, which the standard tables discard. All tiles share one set of tables.
    """

    step: int

    @override
    def encode(self, pixels: UInt8Array, tile_size: int) -> list[bytes]:
        # Pillow has a high overhead per image, so a column of tiles is one image, with a restart marker between tiles.
        has_several_rows = len(pixels) > tile_size
        restart_rows = tile_size // _DCT_BLOCK_SIZE if has_several_rows else 0
        columns = []
        with tempfile.TemporaryFile(buffering=0) as file:  # Pillow releases the GIL only if it writes to a real file.
            for x in range(0, pixels.shape[1], tile_size):
                start = file.tell()
                self._save_jpeg(pixels[:, x : x + tile_size], file, _IMAGE_ONLY_STREAM, restart_rows)
                file.seek(start)
                columns.append(_split_at_restart_markers(file.read(), tile_size))
        return [tile for row in zip(*columns, strict=True) for tile in row]

    @override
    def decode(self, data: bytes, tile_size: int) -> UInt8Array:
        # Join the streams without the tables' end-of-image marker and the tile's start-of-image marker.
        return simplejpeg.decode_jpeg(self._encode_tables()[:-2] + data[2:])

    @override
    def get_tiff_options(self) -> dict[str, Any]:
        return JpegCodec(FULL_CHROMA_QUALITY).get_tiff_options() | {"jpegtables": self._encode_tables()}

    def _encode_tables(self) -> bytes:
        file = io.BytesIO()
        self._save_jpeg(np.zeros((_DCT_BLOCK_SIZE, _DCT_BLOCK_SIZE, 4), np.uint8), file, _TABLES_ONLY_STREAM)
        return file.getvalue()

    def _save_jpeg(self, rgbx: UInt8Array, file: IO[bytes], stream_type: int, restart_rows: int = 0) -> None:
        """Encode (height, width, 4) `rgbx`, which may be a window of a wider array, without copying it."""
        # The DC coefficient has a finer step, since the background would otherwise show block edges.
        table = [self.step // 2] + [self.step] * 63
        height, width, _ = rgbx.shape
        row_stride = rgbx.strides[0]
        # Pillow requires a buffer that includes a whole last row, but reads only the window's part of it.
        buffer = as_strided(rgbx, (height * row_stride,), (1,), writeable=False)
        image = Image.frombuffer("RGBX", (width, height), buffer, "raw", "RGBX", row_stride, 1)
        image.save(
            file, "JPEG", qtables=[table], subsampling=0, streamtype=stream_type, restart_marker_rows=restart_rows
        )


def _iter_tiles(pixels: UInt8Array, tile_size: int) -> Iterator[UInt8Array]:
    """Yield the square tiles of (height, width, channels) `pixels` as views, in row-major order."""
    for y in range(0, pixels.shape[0], tile_size):
        for x in range(0, pixels.shape[1], tile_size):
            yield pixels[y : y + tile_size, x : x + tile_size]


def _split_at_restart_markers(jpeg: bytes, tile_height: int) -> list[bytes]:
    """Split the JPEG of a column of tiles into one JPEG for each tile.

    A restart marker resets the encoder's state, so each result has the same bytes as if its tile were encoded alone.
    """
    start_of_image = jpeg[:2]
    end_of_image = jpeg[-2:]
    header_parts = [start_of_image]
    offset = len(start_of_image)
    for marker, payload, segment_end in iterate_jpeg_segments(jpeg):
        if marker == BASELINE_FRAME_MARKER:
            # The frame header has a marker (2 bytes), a length (2), a precision (1), and then the height (2).
            header_parts += [jpeg[offset : offset + 5], tile_height.to_bytes(2), payload[3:]]
        elif marker != _RESTART_INTERVAL_MARKER:
            header_parts.append(jpeg[offset:segment_end])
        offset = segment_end
    scans = _RESTART_MARKER.split(memoryview(jpeg)[offset:-2])
    return [b"".join([*header_parts, scan, end_of_image]) for scan in scans]


def create_tile_codec(encoding: Encoding, channel_count: int = 3) -> TileCodec:
    """Return the codec for `encoding`. Only RGB is ever compressed as JPEG."""
    if channel_count != 3 or not encoding.quality:
        return LosslessCodec(encoding.lossless_codec or "deflate")
    return FlatJpegCodec(encoding.step) if encoding.step else JpegCodec(encoding.quality)


def select_jpeg_encoding(default_encoding: Encoding, patches: UInt8Array, tissue_mask: NDArray[np.bool_]) -> Encoding:
    """Return `default_encoding` if it preserves the tissue's colors, and otherwise the coarsest flat JPEG that does.

    `patches` is a (count, size, size, 4) RGBX sample of the output, and `tissue_mask` has shape (count, size, size).
    If no step meets `MAX_MEAN_DELTA_E`, the result has the finest one.
    """
    pixel_indices = np.flatnonzero(tissue_mask)[::_ERROR_SAMPLE_STRIDE]
    if len(pixel_indices) == 0:
        return default_encoding
    expected_lab = rgb_to_lab(patches.reshape(-1, 4)[pixel_indices, :3])
    stacked_patches = np.concatenate(patches)
    stack_height = len(stacked_patches)

    def is_accurate(encoding: Encoding) -> bool:
        codec = create_tile_codec(encoding)
        [data] = codec.encode(stacked_patches, stack_height)
        actual_lab = rgb_to_lab(codec.decode(data, stack_height).reshape(-1, 3)[pixel_indices])
        mean_delta_e = np.linalg.norm(actual_lab - expected_lab, axis=1).mean()
        logger.debug("JPEG quality %s, step %s: mean CIE76 error %.2f", encoding.quality, encoding.step, mean_delta_e)
        return bool(mean_delta_e <= MAX_MEAN_DELTA_E)

    if is_accurate(default_encoding):
        return default_encoding
    candidates = [replace(default_encoding, step=step) for step in QUANTIZATION_STEPS]
    return candidates[bisect_left(candidates, True, hi=len(candidates) - 1, key=is_accurate)]

"""JPEG and JPEG 2000 decoding: color spaces, and the detection of corrupt data that libjpeg ignores."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from wsinorm._utils.buffers import allocate_pooled_array
from wsinorm._utils.geometry import Size
from wsinorm._utils.jit import kernel
from wsinorm.color.pixels import UInt8Array

#: Maps a tile's compressed bytes and its index to samples of shape (height, width, channels).
type Decoder = Callable[[bytes, int], NDArray[Any]]

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"
BASELINE_FRAME_MARKER = 0xC0
PROGRESSIVE_FRAME_MARKER = 0xC2
HUFFMAN_TABLES_MARKER = 0xC4
START_OF_SCAN_MARKER = 0xDA
JFIF_MARKER = 0xE0
ADOBE_MARKER = 0xEE
#: An Adobe segment without its last byte, the color transform: 0 for RGB, or 1 for YCbCr.
ADOBE_SEGMENT_PREFIX = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
#: A Huffman table starts with its class and ID, and with the number of codes of each length from 1 to 16.
HUFFMAN_HEADER_BYTES = 17
LUMA_AC_TABLE_ID = 0x10
#: Some cameras leave up to this many unused bytes before a marker.
MAX_PADDING_BYTES = 32
#: Shorter than any disk sector, so that every zeroed sector contains it.
ZERO_RUN = bytes(256)

#: The SOC and SIZ markers, which start a JPEG 2000 codestream.
CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
CODING_STYLE_MARKER = b"\xff\x52"


def iterate_jpeg_segments(jpeg: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yield the marker, the payload and the end offset of each segment, up to the first start of scan."""
    offset = len(START_OF_IMAGE)
    while len(jpeg) > offset + 4 and jpeg[offset] == 0xFF:
        marker = jpeg[offset + 1]
        end_offset = offset + 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
        yield marker, jpeg[offset + 4 : end_offset], end_offset
        if marker == START_OF_SCAN_MARKER:
            return
        offset = end_offset


def _get_payloads_by_marker(jpeg: bytes) -> dict[int, bytes]:
    return {marker: payload for marker, payload, _ in iterate_jpeg_segments(jpeg)}


def is_marked_ycbcr(jpeg: bytes) -> bool:
    """Return whether a JPEG's header implies YCbCr. Bio-Formats 6 and QuPath wrote such tiles in TIFFs tagged RGB."""
    payloads = _get_payloads_by_marker(jpeg)
    frame_header = payloads.get(BASELINE_FRAME_MARKER) or payloads.get(PROGRESSIVE_FRAME_MARKER, b"")
    component_ids = frame_header[6::3]
    sampling_factors = frame_header[7::3]
    is_jfif = JFIF_MARKER in payloads and component_ids == b"\1\2\3"
    is_subsampled = len(set(sampling_factors)) > 1
    return is_jfif or is_subsampled


def get_jpeg_color_space(jpeg: bytes) -> Literal["RGB", "YCbCr"] | None:
    """Return the color space that a JPEG's own markers declare, or None if they declare none."""
    payloads = _get_payloads_by_marker(jpeg)
    adobe_segment = payloads.get(ADOBE_MARKER, b"")
    if adobe_segment.startswith(b"Adobe") and len(adobe_segment) >= 12:
        return "YCbCr" if adobe_segment[11] else "RGB"
    component_ids = payloads.get(BASELINE_FRAME_MARKER, b"")[6::3]
    if component_ids == b"RGB":
        return "RGB"
    return "YCbCr" if is_marked_ycbcr(jpeg) else None


def create_jpeg_decoder(tables: bytes | None, is_rgb: bool, tile_size: Size) -> Decoder:
    """Return a decoder for JPEG tiles that share `tables` and are stored as RGB if `is_rgb`, or else as YCbCr.

    It raises `ValueError` on corrupt data, where libjpeg by default fills the rest of the tile with gray.
    """
    color_transform = b"\0" if is_rgb else b"\1"
    header = START_OF_IMAGE + ADOBE_SEGMENT_PREFIX + color_transform
    if tables:
        header += tables[len(START_OF_IMAGE) : -len(END_OF_IMAGE)]

    def decode_tile(data: bytes, tile_index: int) -> UInt8Array:
        if not data.startswith(START_OF_IMAGE):
            raise ValueError("not JPEG data")
        body_offset = len(START_OF_IMAGE)
        # A JFIF segment would override the Adobe segment, and make libjpeg decode RGB as YCbCr.
        if data.startswith(b"\xff\xe0", body_offset):
            body_offset += 2 + int.from_bytes(data[4:6])
        jpeg = header + memoryview(data)[body_offset:]
        with suppress(ValueError):  # The tile may be larger than `tile_size`.
            return simplejpeg.decode_jpeg(jpeg, buffer=allocate_pooled_array((3 * tile_size.area,)), strict=True)
        return simplejpeg.decode_jpeg(jpeg, strict=True)

    return decode_tile


def decode_jpeg_strictly(jpeg: bytes) -> UInt8Array | None:
    """Return RGB of shape (height, width, 3), or None for a nonstandard file that needs a more lenient decoder.

    Raise `ValueError` if the file is corrupt.
    """
    if _has_zeroed_data(jpeg):
        raise ValueError("a part of it is filled with zeros")
    try:
        return simplejpeg.decode_jpeg(jpeg, strict=True)
    except ValueError as error:
        # libjpeg's warnings can be distinguished only by their text.
        extraneous = re.search(r"(\d+) extraneous bytes", str(error))
        if extraneous and _is_padding(jpeg, int(extraneous[1])):
            return None
        if "Corrupt JPEG data" in str(error):
            raise
    return None


def _is_padding(jpeg: bytes, byte_count: int) -> bool:
    """Return whether `byte_count` unused bytes are few, or are one repeated value before the end of the image."""
    end_offset = jpeg.rfind(END_OF_IMAGE)
    return byte_count <= MAX_PADDING_BYTES or len(set(jpeg[end_offset - byte_count : end_offset])) == 1


def _has_zeroed_data(jpeg: bytes) -> bool:
    """Return whether a baseline JPEG's scan has a run of zero bytes, which may decode without an error.

    Such a run is valid only if zero bits are the end-of-block code, which is how uniform blocks are encoded.
    """
    is_baseline = False
    zeros_encode_detail = False
    for marker, payload, end_offset in iterate_jpeg_segments(jpeg):
        if marker == BASELINE_FRAME_MARKER:
            is_baseline = True
        elif marker == HUFFMAN_TABLES_MARKER and _has_nonzero_first_ac_symbol(payload):
            zeros_encode_detail = True
        elif marker == START_OF_SCAN_MARKER and is_baseline and zeros_encode_detail:
            scan_data = jpeg[end_offset : jpeg.find(END_OF_IMAGE, end_offset)]
            return ZERO_RUN in scan_data.rstrip(b"\0")
    return False


def _has_nonzero_first_ac_symbol(tables: bytes) -> bool:
    """Return whether the luma AC table's first code, which is all zero bits, has a symbol other than end-of-block."""
    while len(tables) > HUFFMAN_HEADER_BYTES:
        if tables[0] == LUMA_AC_TABLE_ID and tables[HUFFMAN_HEADER_BYTES] != 0:
            return True
        symbol_count = sum(tables[1:HUFFMAN_HEADER_BYTES])
        tables = tables[HUFFMAN_HEADER_BYTES + symbol_count :]
    return False


def decode_ycbcr_jpeg2000(data: bytes, tile_index: int) -> UInt8Array:
    """Decode a JPEG 2000 tile in YCbCr, as Aperio's scanners write it, to RGB of shape (height, width, 3).

    The codec's own conversion is slower, and is not applied to a tile without chroma subsampling.
    """
    import imagecodecs

    # The SIZ segment of three components has 49 bytes. The second component's subsampling factors are at 44 and 45.
    siz_offset = data.index(CODESTREAM_SIGNATURE) + 2
    is_subsampled = data[siz_offset + 44 : siz_offset + 46] != b"\1\1"
    coding_style_offset = data.index(CODING_STYLE_MARKER, siz_offset + 49)
    declares_color_transform = any(data[coding_style_offset + 8 : coding_style_offset + 9])
    # TIAToolbox requires a version of imagecodecs that predates `keepcolorspace`.
    can_keep_color_space = imagecodecs.__version__ >= "2027"
    if declares_color_transform or (is_subsampled and not can_keep_color_space):
        return np.asarray(imagecodecs.jpeg2k_decode(data))
    options = {"keepcolorspace": True} if can_keep_color_space else {}
    ycbcr = np.ascontiguousarray(imagecodecs.jpeg2k_decode(data, **options))
    if ycbcr.dtype != np.uint8 or ycbcr.shape[2:] != (3,):
        raise ValueError(f"expected three 8-bit channels, got {ycbcr.dtype} samples of shape {ycbcr.shape}")
    rgb = allocate_pooled_array(ycbcr.shape)
    _convert_ycbcr_to_rgb(ycbcr.reshape(-1), rgb.reshape(-1))
    return rgb


@kernel
def _convert_ycbcr_to_rgb(ycbcr: UInt8Array, rgb: UInt8Array) -> None:
    """Fill `rgb` from `ycbcr`, both of shape (3 * pixel count,), with JFIF's coefficients.

    The rounding is OpenSlide's: each of green's two terms is first rounded to 16 fractional bits.
    """
    for pixel in range(len(rgb) // 3):
        luma = ycbcr[3 * pixel]
        cb = ycbcr[3 * pixel + 1] - 128.0
        cr = ycbcr[3 * pixel + 2] - 128.0
        green_offset = np.floor((np.rint(65536 * (0.5 - 0.34414 * cb)) - np.rint(65536 * 0.71414 * cr)) / 65536)
        rgb[3 * pixel] = min(max(luma + np.rint(1.402 * cr), 0.0), 255.0)
        rgb[3 * pixel + 1] = min(max(luma + green_offset, 0.0), 255.0)
        rgb[3 * pixel + 2] = min(max(luma + np.rint(1.772 * cb), 0.0), 255.0)

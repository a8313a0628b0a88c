"""Plain image output. The metadata is embedded as the EXIF description, so a directory of patches has no sidecars."""

import base64
import io
import struct
import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple, override

import numpy as np
import xxhash
from PIL import Image

from wsinorm._utils.geometry import Size
from wsinorm.color.pixels import UInt8Array
from wsinorm.errors import OutputError
from wsinorm.io.file_types import TIFF_SUFFIXES, open_tiff_quietly
from wsinorm.io.readers.image import open_image_header
from wsinorm.io.writers.layout import Block, Chunk
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.sink import Sink


class _PillowFormat(NamedTuple):
    name: str
    save_options: dict[str, object]
    #: The limit on the width and on the height, in pixels.
    max_dimension: int


_PILLOW_FORMATS = {
    "png": _PillowFormat("PNG", {}, 1 << 20),
    "jpg": _PillowFormat("JPEG", {"subsampling": 0}, 65500),
    "webp": _PillowFormat("WEBP", {"lossless": True, "method": 0}, 16383),
    "plain-tiff": _PillowFormat("TIFF", {}, 1 << 20),
}
MAX_PIXEL_COUNT = 250_000_000
MAX_METADATA_BYTES = 1 << 24
#: The embedded description is this prefix, and then the metadata, compressed and in base64.
METADATA_PREFIX = "wsinorm-record:"
#: The key in `OutputMetadata.blocks` of the single block that covers the whole image.
IMAGE_BLOCK_KEY = "image"

_EXIF_DESCRIPTION_TAG = 270
#: The PNG signature and the IHDR chunk.
_PNG_HEADER_BYTES = 33
_PNG_UNIT_METER = 1
_MICROMETERS_PER_INCH = 25400
#: JFIF stores the resolution in 16 bits.
_JPEG_DPI_LIMIT = 2**16
#: What Pillow and tifffile raise for a corrupt file.
_DECODE_ERRORS = (OSError, SyntaxError, ValueError, RuntimeError, TypeError, LookupError, struct.error)


def check_image_size(size: Size, format_name: str) -> None:
    """Raise `OutputError` if a plain image of this format cannot have `size`."""
    if size.area > MAX_PIXEL_COUNT or max(size) > _PILLOW_FORMATS[format_name].max_dimension:
        raise OutputError(f"{size.width} x {size.height} px is too large for {format_name}. Write .zarr or .tiff.")


class ImageSink(Sink):
    """Collects the chunks in memory, since the file is compressed as a whole. It cannot be sent to a worker."""

    @cached_property
    def _pixels(self) -> UInt8Array:
        """The whole image, with shape (height, width, channels)."""
        width, height = self.layout.size
        pixel_format = self.layout.samples
        return np.full((height, width, len(pixel_format.channels)), pixel_format.fill, np.uint8)

    @override
    def encode_chunk(self, chunk: Chunk, pixels: UInt8Array) -> None:
        region = self.layout.get_chunk_region(chunk)
        self._pixels[region.slices] = pixels[: region.height, : region.width]

    @override
    def write_block(self, block: Block, chunks: Iterable[tuple[Chunk, bytes]], is_rewrite: bool = False) -> int:
        return sum(len(data) for _, data in chunks)

    @override
    def measure_encoded_size(self, pixels: UInt8Array) -> int:
        return len(self._encode_image(pixels))

    def encode_with_metadata(self, metadata: OutputMetadata) -> bytes:
        """Return the whole file with `metadata` embedded. Set `metadata.blocks` to one block for the whole image."""
        # The checksum covers the pixels as a reader will decode them, since the file's bytes are about to include it.
        decoded_pixels = self._pixels
        if self.encoding.quality:
            decoded_pixels = np.asarray(Image.open(io.BytesIO(self._encode_image(self._pixels))))
        checksum = _compute_pixel_checksum(decoded_pixels)
        metadata.blocks = {IMAGE_BLOCK_KEY: {"checksum": checksum, "counts": metadata.total_counts}}

        exif = Image.Exif()
        exif[_EXIF_DESCRIPTION_TAG] = METADATA_PREFIX + base64.b64encode(zlib.compress(metadata.to_bytes())).decode()
        return self._encode_image(self._pixels, exif)

    def _encode_image(self, pixels: UInt8Array, exif: Image.Exif | None = None) -> bytes:
        """Encode (height, width, 1 or 3) `pixels` as a file of the sink's format."""
        pillow_format = _PILLOW_FORMATS[self.encoding.format]
        if pillow_format.name == "PNG":
            return _encode_png(pixels, self.layout.mpp, exif)

        options = dict(pillow_format.save_options)
        if exif:
            options["exif"] = exif
        if self.encoding.quality:
            options["quality"] = self.encoding.quality
        if self.layout.mpp:
            dpi = tuple(_MICROMETERS_PER_INCH / mpp for mpp in self.layout.mpp)
            if pillow_format.name != "JPEG" or max(dpi) < _JPEG_DPI_LIMIT:
                options["dpi"] = dpi

        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        file = io.BytesIO()
        image.save(file, pillow_format.name, **options)
        return file.getvalue()


def _encode_png(pixels: UInt8Array, mpp: tuple[float, float] | None, exif: Image.Exif | None) -> bytes:
    """Encode (height, width, 1 or 3) `pixels` as a PNG file.

    On tissue, one filter with run-length matching compresses as well as Pillow's filter search, and is far faster.
    """
    from imagecodecs import PNG, png_encode

    data = png_encode(np.ascontiguousarray(pixels), level=1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.PAETH)
    extra_chunks = []
    if mpp:
        x_pixels_per_meter = round(1e6 / mpp[0])
        y_pixels_per_meter = round(1e6 / mpp[1])
        resolution = struct.pack(">IIB", x_pixels_per_meter, y_pixels_per_meter, _PNG_UNIT_METER)
        extra_chunks.append(_pack_png_chunk(b"pHYs", resolution))
    if exif:
        extra_chunks.append(_pack_png_chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")))
    return b"".join([data[:_PNG_HEADER_BYTES], *extra_chunks, data[_PNG_HEADER_BYTES:]])


def _pack_png_chunk(chunk_type: bytes, payload: bytes) -> bytes:
    body = chunk_type + payload
    return struct.pack(">I", len(payload)) + body + struct.pack(">I", zlib.crc32(body))


def read_embedded_metadata(path: str) -> OutputMetadata | None:
    """Return the metadata in a plain image's description, or None if the file has none that can be decompressed."""
    try:
        description = _read_description(path)
        if not (isinstance(description, str) and description.startswith(METADATA_PREFIX)):
            return None
        compressed = base64.b64decode(description.removeprefix(METADATA_PREFIX))
        data = zlib.decompressobj().decompress(compressed, MAX_METADATA_BYTES)
    except (*_DECODE_ERRORS, zlib.error):
        return None
    return OutputMetadata.from_bytes(data, path)


def is_image_intact(path: str, metadata: OutputMetadata) -> bool:
    """Return whether the image decodes to pixels with the checksum in `metadata`."""
    checksum = _compute_file_checksum(path)
    return checksum is not None and checksum == _get_expected_checksum(metadata)


def is_image_edited(path: str, metadata: OutputMetadata) -> bool:
    """Return whether the image decodes, but to other pixels than `metadata` describes.

    Image editors keep the metadata when they save a user's changes. A file that does not decode is only damaged.
    """
    checksum = _compute_file_checksum(path)
    return checksum is not None and checksum != _get_expected_checksum(metadata)


def _get_expected_checksum(metadata: OutputMetadata) -> object:
    return metadata.blocks.get(IMAGE_BLOCK_KEY, {}).get("checksum")


def _read_description(path: str) -> object:
    if path.lower().endswith(TIFF_SUFFIXES):  # Pillow rejects a TIFF of more than 179 megapixels.
        with open_tiff_quietly(path) as tiff:
            return tiff.pages.first.description
    image = open_image_header(path)
    if image is None:
        return None
    with image:
        # If a PNG header has no EXIF data, `getexif` decodes the whole file to look for some.
        return image.getexif().get(_EXIF_DESCRIPTION_TAG) if "exif" in image.info else None


def _compute_file_checksum(path: str) -> str | None:
    """Return the checksum of an image file's pixels, or None if it does not decode."""
    try:
        if path.lower().endswith(TIFF_SUFFIXES):
            import tifffile

            return _compute_pixel_checksum(np.asarray(Image.fromarray(tifffile.imread(path)).convert("RGB")))
        image = open_image_header(path)
        if image is None:
            return None
        with image:
            return _compute_pixel_checksum(np.asarray(image if image.mode == "RGB" else image.convert("RGB")))
    except _DECODE_ERRORS:
        return None


def _compute_pixel_checksum(pixels: UInt8Array) -> str:
    """Hash (height, width) or (height, width, 1 or 3) `pixels`. Grayscale counts as three equal channels."""
    rgb = np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3))
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(rgb))

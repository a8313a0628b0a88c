"""The structure of a TIFF file, through tifffile: its integrity, its scans, and each page's tiles and tags."""

import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from wsinorm._utils.console import mute_unhandled_log
from wsinorm._utils.geometry import Size, ceil_div
from wsinorm.errors import DamagedFileError, ReadError, UnsupportedInputError, WsinormError
from wsinorm.io import storage
from wsinorm.io.readers.channels import find_qptiff_fluorescence
from wsinorm.io.readers.decoders import Decoder, create_jpeg_decoder, decode_ycbcr_jpeg2000, is_marked_ycbcr
from wsinorm.io.readers.ome import parse_ome_images
from wsinorm.io.readers.remote import open_header_source
from wsinorm.io.readers.scenes import Series, filter_scans
from wsinorm.io.readers.slide import Mpp, check_size
from wsinorm.io.readers.spacing import Spacing, convert_to_micrometers, parse_mpp, parse_positive_number
from wsinorm.io.readers.tiles import TiledImage

type Page = TiffPage | TiffFrame

#: What tifffile raises on a damaged header.
TIFF_PARSE_ERRORS = (ValueError, LookupError, TypeError, ArithmeticError, AttributeError, RuntimeError, struct.error)
#: The most that one read system call returns.
MAX_STRIP_BYTES = 2**31 - 2**12
JPEG_HEADER_BYTES = 4096
#: The unit for each value of the ResolutionUnit tag.
RESOLUTION_UNITS = {2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}


class TiffLevel(NamedTuple):
    """One pyramid level of a scan."""

    #: The length of each axis of level 0, by its lower-case letter.
    axis_lengths: dict[str, int]
    #: One page, or one per channel. tifffile gives None for a page that is missing from the file.
    pages: Sequence[Page]


@mute_unhandled_log("tifffile")
def open_tiff(path: str) -> TiffFile:
    """Open a TIFF file. Raise `DamagedFileError` if it is truncated, where tifffile would skip the lost pages."""
    try:
        tiff = tifffile.TiffFile(open_header_source(path))
    except WsinormError:
        raise
    except TIFF_PARSE_ERRORS as error:
        raise _create_truncation_error(path) from error
    try:
        _check_complete(path, tiff)
    except ReadError, DamagedFileError:
        tiff.close()
        raise
    except (*TIFF_PARSE_ERRORS, OSError) as error:
        tiff.close()
        raise _create_truncation_error(path) from error
    return tiff


def is_intact_tiff(path: str) -> bool:
    """Return whether `path` is a TIFF file that contains all of its pages and their data."""
    try:
        open_tiff(path).close()
    except WsinormError:
        return False
    return True


def _check_complete(path: str, tiff: TiffFile) -> None:
    pages = [page for page in tiff.pages if page is not None]
    # The last page's offset to the next page must be 0.
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if not pages or tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise _create_truncation_error(path)
    for page in pages:
        end_offsets = np.add(page.dataoffsets, page.databytecounts)
        missing_indices = np.flatnonzero(end_offsets > tiff.filehandle.size)
        if missing_indices.size == 0:
            continue
        keyframe = page.keyframe
        if page is not pages[0] or not keyframe.is_tiled:
            raise _create_truncation_error(path)
        row, column = divmod(int(missing_indices[0]), ceil_div(keyframe.imagewidth, keyframe.tilewidth))
        origin = (column * keyframe.tilewidth, row * keyframe.tilelength)
        raise DamagedFileError(f"{path}: the file is truncated before the tile at {origin}. Copy it again.")


def _create_truncation_error(path: str) -> DamagedFileError:
    return DamagedFileError(f"{path}: the file is truncated or damaged. Copy it again.")


def create_page_tiles(path: str, page: Page) -> list[TiledImage]:
    """Return a page as one `TiledImage`, or as one per sample if the samples are stored in separate planes."""
    keyframe = page.keyframe
    size = Size(keyframe.imagewidth, keyframe.imagelength)
    check_size(size)
    if keyframe.is_tiled:
        tile_size = Size(keyframe.tilewidth, keyframe.tilelength)
    else:
        tile_size = Size(size.width, min(keyframe.rowsperstrip, size.height))
    plane_count = keyframe.samplesperpixel if keyframe.planarconfig == PLANARCONFIG.SEPARATE else 1
    offsets = page.dataoffsets
    lengths = page.databytecounts
    file_size = keyframe.parent.filehandle.size

    is_8_bit_rgb = keyframe.samplesperpixel == 3 and plane_count == 1 and keyframe.bitspersample == 8
    if is_8_bit_rgb and keyframe.compression == COMPRESSION.APERIO_JP2000_YCBC:
        return [TiledImage(path, size, tile_size, offsets, lengths, decode_ycbcr_jpeg2000, file_size)]
    if is_8_bit_rgb and keyframe.compression == COMPRESSION.JPEG:
        is_rgb = keyframe.photometric == PHOTOMETRIC.RGB and not is_ycbcr_tagged_rgb(path, page)
        decoder = create_jpeg_decoder(page.jpegtables, is_rgb, tile_size)
        return [TiledImage(path, size, tile_size, offsets, lengths, decoder, file_size)]

    if not keyframe.is_tiled and keyframe.is_final and keyframe.bitspersample % 8 == 0:
        # Uncompressed rows can be read individually, whatever the size of their strip.
        row_count = plane_count * size.height
        row_bytes = sum(lengths) // row_count
        offsets = offsets[0] + row_bytes * np.arange(row_count)
        lengths = [row_bytes] * row_count
        tile_size = Size(size.width, 1)
        decoder = _create_row_decoder(keyframe, plane_count)
    else:
        decoder = _create_tifffile_decoder(page)
    if tile_size.area * 3 > MAX_STRIP_BYTES:
        raise UnsupportedInputError(
            f"{path}: a strip of over 2 GiB cannot be read in parts. Save the image as a tiled TIFF."
        )
    tiles_per_plane = len(offsets) // plane_count
    planes = []
    for start in range(0, plane_count * tiles_per_plane, tiles_per_plane):
        indices = slice(start, start + tiles_per_plane)
        planes.append(TiledImage(path, size, tile_size, offsets[indices], lengths[indices], decoder, file_size))
    return planes


def _create_tifffile_decoder(page: Page) -> Decoder:
    jpeg_tables = page.jpegtables
    decode_segment = page.keyframe.decode

    def decode_tile(data: bytes, tile_index: int) -> NDArray[Any]:
        segment, _, _ = decode_segment(data, tile_index, jpegtables=jpeg_tables)
        return segment[0]  # The first axis is the depth.

    return decode_tile


def _create_row_decoder(keyframe: TiffPage, plane_count: int) -> Decoder:
    def decode_rows(data: bytes, tile_index: int) -> NDArray[Any]:
        samples = np.frombuffer(data, keyframe.dtype.newbyteorder(keyframe.parent.byteorder))
        return samples.reshape(-1, keyframe.imagewidth, keyframe.samplesperpixel // plane_count)

    return decode_rows


def is_ycbcr_tagged_rgb(path: str, page: Page) -> bool:
    """Return whether a page is tagged RGB, although the header of its largest JPEG tile implies YCbCr."""
    if page.keyframe.compression != COMPRESSION.JPEG or page.keyframe.photometric != PHOTOMETRIC.RGB:
        return False
    largest_tile_offset = page.dataoffsets[np.argmax(page.databytecounts)]
    return is_marked_ycbcr(storage.read_bytes(path, largest_tile_offset, JPEG_HEADER_BYTES))


def list_tiff_scans(tiff: TiffFile) -> list[Series]:
    """Return the scans of a TIFF file. Their `levels` are `TiffLevel` objects."""
    remaining_ome_images = parse_ome_images(tiff.ome_metadata) if tiff.is_ome else []
    images: list[Series] = []
    for series in tiff.series:
        keyframe = series.keyframe
        axis_lengths = dict(zip(series.axes.lower(), series.shape, strict=True))
        size = Size(keyframe.imagewidth, keyframe.imagelength)
        check_size(size)
        # tifffile omits an OME image that has no pixels in this file, so images are matched by size, in order.
        image = Series(size, is_declared=False)
        for index, ome_image in enumerate(remaining_ome_images):
            if ome_image.size == size:
                image = ome_image
                remaining_ome_images = remaining_ome_images[index + 1 :]
                break
        image = _add_tag_metadata(image, tiff, series)
        if keyframe.is_reduced and images and not image.is_declared:
            continue
        if series.axes in ("IYXS", "QYXS"):  # These are independent pages that tifffile has grouped by their shape.
            del axis_lengths[series.axes[0].lower()]
            for pages in zip(*(level.pages for level in series.levels), strict=False):
                images.append(replace(image, levels=[TiffLevel(axis_lengths, [page]) for page in pages]))
        else:
            levels = [TiffLevel(axis_lengths, list(level.pages)) for level in series.levels]
            images.append(replace(image, levels=levels))
    return filter_scans(images)


def _add_tag_metadata(image: Series, tiff: TiffFile, series: TiffPageSeries) -> Series:
    """Return `image` with the values that OME-XML has not supplied taken from the TIFF tags of `series`."""
    keyframe = series.keyframe
    # Other vendors' labels are recognized by their lack of a pixel size, so they must not inherit the scan's.
    described_page = tiff.pages.first if tiff.is_svs else keyframe
    svs_mpp, svs_objective_power = parse_svs_description(described_page.description)
    name = image.name or series.name or ""
    if not name and not image.is_declared:
        # The fields are removed, because a final `|Barcode = 1` would classify the scan as a barcode image.
        title = re.split(r"\n|\|\s*\w[\w ]*=", keyframe.description, maxsplit=1)[0]
        name = title[-80:]
    descriptions = [page.keyframe.description for page in series.pages if page is not None]
    qptiff_evidence = find_qptiff_fluorescence(descriptions, keyframe.samplesperpixel)
    return replace(
        image,
        name=name,
        mpp=image.mpp or svs_mpp or _get_tag_mpp(keyframe),
        objective_power=image.objective_power or svs_objective_power,
        significant_bits=image.significant_bits or _get_tag_significant_bits(keyframe),
        is_tiled=keyframe.is_tiled,
        fluorescence_evidence=image.fluorescence_evidence or qptiff_evidence,
    )


def parse_svs_description(description: str) -> tuple[Mpp | None, float | None]:
    """Return the pixel size and the objective power from the `|key = value` fields of Aperio, Motic and others."""
    fields = dict(re.findall(r"\|\s*(MPP|AppMag)\s*=\s*([\d.,eE+-]+)", description))
    return parse_mpp(fields.get("MPP"), fields.get("MPP")), parse_positive_number(fields.get("AppMag"))


def get_tag_spacing(page: Page) -> Spacing | None:
    """Return the pixel spacing from a page's resolution tags, in the page's resolution unit."""
    try:
        x_resolution, y_resolution = page.keyframe.resolution
        return 1 / x_resolution, 1 / y_resolution
    except TIFF_PARSE_ERRORS:
        return None


def _get_tag_mpp(page: TiffPage) -> Mpp | None:
    unit = RESOLUTION_UNITS.get(page.resolutionunit)
    if page.parent.is_imagej:
        unit = page.parent.imagej_metadata.get("unit", unit)
    spacing = get_tag_spacing(page)
    if spacing is None:
        return None
    return parse_mpp(convert_to_micrometers(spacing[0], unit), convert_to_micrometers(spacing[1], unit))


def _get_tag_significant_bits(page: TiffPage) -> int | None:
    if page.bitspersample % 8:
        return int(page.bitspersample)
    max_sample_value = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return max_sample_value.bit_length() or None

"""The reader for DICOM series, which determines each level's pixel spacing, color space and frame index."""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import openslide
import pydicom
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import parse_basic_offsets, parse_fragments

from wsinorm._utils.geometry import Size, ceil_div
from wsinorm.io.readers.decoders import Decoder, create_jpeg_decoder, decode_ycbcr_jpeg2000, get_jpeg_color_space
from wsinorm.io.readers.openslide import OpenSlideReader, convert_open_errors
from wsinorm.io.readers.scenes import check_single_scene
from wsinorm.io.readers.slide import Slide
from wsinorm.io.readers.spacing import Spacing, parse_positive_number
from wsinorm.io.readers.tiles import SharedFile, TiledImage
from wsinorm.io.slide_files import list_series_files

PIXEL_DATA_TAG = b"\xe0\x7f\x10\x00"
PIXEL_DATA_HEADER_BYTES = 12
ITEM_HEADER_BYTES = 8
JPEG_HEADER_BYTES = 1 << 16
UNDEFINED_LENGTH = 0xFFFFFFFF
SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\x00\x00\x00\x00"
#: The first bytes of a JPEG, a JPEG 2000 codestream and a JP2 file.
FRAME_SIGNATURES = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\x00\x00\x00\x0cjP")
#: What pydicom raises on a damaged or truncated file.
PARSE_ERRORS = (pydicom.errors.InvalidDicomError, AttributeError, OSError, EOFError, ValueError, struct.error)


class DicomLevel(NamedTuple):
    """One pyramid level of a series."""

    size: Size
    spacing: Spacing | None
    #: None for a level that is left to OpenSlide.
    tiles: TiledImage | None
    #: Whether OpenSlide may decode the level in the wrong color space.
    overrides_openslide: bool


class _Instance(NamedTuple):
    path: str
    header: Dataset
    #: The file offset of the Pixel Data element's value.
    pixel_data_offset: int
    #: None for a transfer syntax that is left to OpenSlide.
    decoder: Decoder | None
    overrides_openslide: bool


class _Frame(NamedTuple):
    #: The file offset of its first fragment's data.
    offset: int
    fragment_lengths: list[int]

    @property
    def length(self) -> int:
        """The bytes up to the end of its last fragment, including the item headers in between."""
        return sum(self.fragment_lengths) + ITEM_HEADER_BYTES * (len(self.fragment_lengths) - 1)


def open_dicom_slide(path: str, scene: int | None) -> Slide:
    """Open the series that the local DICOM file at `path` belongs to."""
    check_single_scene(scene)
    with convert_open_errors("dicom", lambda: all(map(_is_intact, list_series_files(path)))):
        try:
            levels = _read_levels(list_series_files(path))
        except PARSE_ERRORS as error:
            openslide.OpenSlide(path).close()  # If OpenSlide rejects the series too, its error names the attribute.
            raise ValueError(error) from error
        return OpenSlideReader(
            path,
            candidates=[level.tiles for level in levels if level.tiles],
            trusted_sizes={level.size for level in levels if level.overrides_openslide},
            spacings={level.size: level.spacing for level in levels},
        )


def _read_levels(paths: Iterable[str]) -> list[DicomLevel]:
    """Return the levels among the files of one series. A level is one instance, or a concatenation of several."""
    instances_by_size: dict[Size, dict[str, _Instance]] = {}
    for path in paths:
        instance = _read_volume_instance(path)
        if instance:
            size = Size(instance.header.TotalPixelMatrixColumns, instance.header.TotalPixelMatrixRows)
            # A copy of a file has the same SOPInstanceUID, and counts once.
            instances_by_size.setdefault(size, {}).setdefault(instance.header.SOPInstanceUID, instance)
    return [_create_level(size, instances.values()) for size, instances in instances_by_size.items()]


def _is_intact(path: str) -> bool:
    """Return whether the header of a DICOM file parses and its pixel data is complete."""
    try:
        with open(path, "rb") as file:
            header = pydicom.dcmread(file, stop_before_pixels=True)
            syntax = header.file_meta.TransferSyntaxUID
            if syntax == uid.DeflatedExplicitVRLittleEndian:  # pydicom has inflated the whole file.
                return True
            element_header = file.read(8 if syntax == uid.ImplicitVRLittleEndian else PIXEL_DATA_HEADER_BYTES)
            if not element_header.startswith(PIXEL_DATA_TAG):
                return False
            length = int.from_bytes(element_header[-4:], "little")
            if length != UNDEFINED_LENGTH:
                return file.tell() + length <= os.path.getsize(path)
            _, end_offset = _list_fragments(file)
            file.seek(end_offset)
            return file.read(ITEM_HEADER_BYTES) == SEQUENCE_DELIMITER
    except PARSE_ERRORS:
        return False


def _read_volume_instance(path: str) -> _Instance | None:
    """Return None for a label, an overview, a thumbnail or any other instance that is not part of a level."""
    with open(path, "rb") as file:
        header = pydicom.dcmread(file, stop_before_pixels=True)
        is_slide = header.file_meta.get("MediaStorageSOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage
        if not is_slide or "VOLUME" not in (header.get("ImageType") or ()):
            return None
        pixel_data_offset = file.seek(PIXEL_DATA_HEADER_BYTES, os.SEEK_CUR)
        decoder, overrides_openslide = _select_decoder(header, file)
        return _Instance(path, header, pixel_data_offset, decoder, overrides_openslide)


def _select_decoder(header: Dataset, file: BinaryIO) -> tuple[Decoder | None, bool]:
    """Return an instance's decoder, and whether it overrides OpenSlide's. `file` is at the Pixel Data's value."""
    syntax = header.file_meta.TransferSyntaxUID
    photometric = header.PhotometricInterpretation
    if syntax == uid.JPEGBaseline8Bit:
        parse_basic_offsets(file)
        file.seek(ITEM_HEADER_BYTES, os.SEEK_CUR)
        # OpenSlide follows PhotometricInterpretation even where the JPEG's own markers contradict it.
        declared_color_space = "RGB" if photometric == "RGB" else "YCbCr"
        color_space = get_jpeg_color_space(file.read(JPEG_HEADER_BYTES)) or declared_color_space
        decoder = create_jpeg_decoder(None, color_space == "RGB", Size(header.Columns, header.Rows))
        return decoder, color_space != declared_color_space
    if syntax not in (uid.JPEG2000, uid.JPEG2000Lossless):
        return None, False
    if photometric == "YBR_ICT":
        # OpenSlide assumes that the codestream declares its color transform. Those from Aperio's scanners do not.
        return decode_ycbcr_jpeg2000, True
    return lambda data, tile_index: imagecodecs.jpeg2k_decode(data), False


def _create_level(size: Size, members: Iterable[_Instance]) -> DicomLevel:
    instances = sorted(members, key=lambda instance: instance.header.get("InConcatenationNumber") or 1)
    overrides_openslide = any(instance.overrides_openslide for instance in instances)
    # Parsing each frame's position is slow, so OpenSlide keeps the sparse levels that it decodes correctly.
    is_tiled_full = all(_is_tiled_full(instance.header) for instance in instances)
    tiles = None
    if overrides_openslide or (is_tiled_full and all(instance.decoder for instance in instances)):
        try:
            tiles = _FrameTiles(size, instances)
        except PARSE_ERRORS as error:
            if overrides_openslide:
                file_name = os.path.basename(instances[0].path)
                raise ValueError(f"cannot index the frames of {file_name}: {error}") from error
    return DicomLevel(size, _get_spacing(instances[0].header), tiles, overrides_openslide)


def _is_tiled_full(header: Dataset) -> bool:
    return bool(header.get("DimensionOrganizationType") == "TILED_FULL")


def _get_spacing(header: Dataset) -> Spacing | None:
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        try:
            row_spacing, column_spacing = header[keyword][0].PixelMeasuresSequence[0].PixelSpacing
        except AttributeError, LookupError, TypeError, ValueError:
            continue
        x_spacing = parse_positive_number(column_spacing)
        y_spacing = parse_positive_number(row_spacing)
        if x_spacing and y_spacing:
            return x_spacing, y_spacing
    return None


class _ConcatenatedFiles(SharedFile):
    """Several local files, addressed as if they were joined end to end. No read may span two of them."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._files = [SharedFile(path) for path in paths]
        #: The offset at which each file starts, followed by the total size.
        self.offsets = list(accumulate(map(os.path.getsize, paths), initial=0))

    def read(self, offset: int, length: int) -> bytes:
        file_index = bisect_right(self.offsets, offset) - 1
        return self._files[file_index].read(offset - self.offsets[file_index], length)


class _FrameTiles(TiledImage):
    """The frames of one level's instances. A tile's byte range runs from its first fragment to the end of its last."""

    def __init__(self, size: Size, instances: Sequence[_Instance]) -> None:
        tile_size = Size(instances[0].header.Columns, instances[0].header.Rows)
        column_count = ceil_div(size.width, tile_size.width)
        row_count = ceil_div(size.height, tile_size.height)
        tile_count = column_count * row_count
        files = _ConcatenatedFiles([instance.path for instance in instances])
        offsets = [0] * tile_count
        lengths = [0] * tile_count
        decoders = [instance.decoder for instance in instances]
        instance_indices = [0] * tile_count
        split_frames: dict[int, Sequence[int]] = {}
        frame_count = 0
        for instance_index, instance in enumerate(instances):
            frames = _list_frames(instance)
            if _has_frame_positions(instance.header):
                tile_indices = _get_tile_indices(instance.header, column_count, row_count)
            else:
                tile_indices = list(range(frame_count, frame_count + len(frames)))
            frame_count += len(frames)
            for tile_index, frame in zip(tile_indices, frames, strict=True):
                # Frames beyond the first for a tile belong to other optical paths.
                if 0 <= tile_index < tile_count and not lengths[tile_index]:
                    offsets[tile_index] = files.offsets[instance_index] + frame.offset
                    lengths[tile_index] = frame.length
                    instance_indices[tile_index] = instance_index
                    if len(frame.fragment_lengths) > 1:
                        split_frames[tile_index] = frame.fragment_lengths
        if frame_count < tile_count and not _has_frame_positions(instances[0].header):
            raise ValueError(f"expected {tile_count} frames, found {frame_count}")

        def decode_frame(data: bytes, tile_index: int) -> NDArray[Any]:
            decoder = decoders[instance_indices[tile_index]]
            if decoder is None:
                raise ValueError("the instances of its level have different transfer syntaxes")
            if tile_index in split_frames:
                data = _join_fragments(data, split_frames[tile_index])
            return decoder(data, tile_index)

        super().__init__(instances[0].path, size, tile_size, offsets, lengths, decode_frame, files.offsets[-1])
        self._file = files


def _has_frame_positions(header: Dataset) -> bool:
    if _is_tiled_full(header):
        return False
    frame_groups = header.get("PerFrameFunctionalGroupsSequence")
    return bool(frame_groups) and "PlanePositionSlideSequence" in frame_groups[0]


def _get_tile_indices(header: Dataset, column_count: int, row_count: int) -> list[int]:
    """Return each frame's row-major index in the tile grid, or -1 for a frame outside it."""
    tile_indices = []
    for frame_group in header.PerFrameFunctionalGroupsSequence:
        position = frame_group.PlanePositionSlideSequence[0]
        column = (position.ColumnPositionInTotalImagePixelMatrix - 1) // header.Columns
        row = (position.RowPositionInTotalImagePixelMatrix - 1) // header.Rows
        is_inside = 0 <= column < column_count and 0 <= row < row_count
        tile_indices.append(row * column_count + column if is_inside else -1)
    return tile_indices


def _list_fragments(file: BinaryIO) -> tuple[list[int], int]:
    """Return the file offset of each fragment's item, and the offset after the last one."""
    parse_basic_offsets(file)
    _, item_offsets = parse_fragments(file)
    if not item_offsets:
        raise ValueError("the pixel data has no fragments")
    file.seek(item_offsets[-1] + 4)
    last_length = int.from_bytes(file.read(4), "little")
    return item_offsets, item_offsets[-1] + ITEM_HEADER_BYTES + last_length


def _list_frames(instance: _Instance) -> list[_Frame]:
    frame_count = int(instance.header.get("NumberOfFrames") or 1)
    frames: list[_Frame] = []
    with open(instance.path, "rb") as file:
        file.seek(instance.pixel_data_offset)
        item_offsets, end_offset = _list_fragments(file)
        has_split_frames = len(item_offsets) > frame_count
        for item_offset, next_offset in pairwise([*item_offsets, end_offset]):
            data_offset = item_offset + ITEM_HEADER_BYTES
            if not frames or not has_split_frames or _is_frame_start(file, data_offset):
                frames.append(_Frame(data_offset, []))
            frames[-1].fragment_lengths.append(next_offset - data_offset)
    if len(frames) != frame_count:
        raise ValueError(f"expected {frame_count} frames, found {len(frames)}")
    return frames


def _is_frame_start(file: BinaryIO, offset: int) -> bool:
    file.seek(offset)
    return file.read(8).startswith(FRAME_SIGNATURES)


def _join_fragments(data: bytes, fragment_lengths: Iterable[int]) -> bytes:
    """Return `data` without the item headers between its fragments."""
    fragments = []
    offset = 0
    for length in fragment_lengths:
        fragments.append(data[offset : offset + length])
        offset += length + ITEM_HEADER_BYTES
    return b"".join(fragments)

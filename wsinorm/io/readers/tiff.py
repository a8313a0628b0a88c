"""The reader for SVS, generic TIFF and OME-TIFF files, on a disk or at a URL."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import tee
from math import prod
from typing import Any, override

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from wsinorm._utils.geometry import Region, Size
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.errors import DamagedFileError, UnsupportedInputError, WsinormError
from wsinorm.io import file_types, storage
from wsinorm.io.file_types import open_tiff_quietly
from wsinorm.io.readers import tiff_pages
from wsinorm.io.readers.channels import create_not_rgb_error, detect_channel_layout, reject_fluorescence
from wsinorm.io.readers.image import ORIENTATION_TAG, apply_orientation, open_image_slide
from wsinorm.io.readers.remote import convert_access_errors, open_header_source, pin_version
from wsinorm.io.readers.scenes import Series, check_single_scene, select_scan
from wsinorm.io.readers.slide import Slide, SlideInfo, create_transparent_pixels
from wsinorm.io.readers.spacing import remove_level_padding
from wsinorm.io.readers.tiles import TiledImage

logger = logging.getLogger(__name__)

LOCAL_ONLY_SUFFIXES = {*file_types.INPUT_SUFFIXES, ".dcm"} - {".svs", *file_types.TIFF_SUFFIXES}


def open_tiff_slide(path: str, vendor: str | None, scene: int | None) -> Slide:
    """Open a scene of a local TIFF file. `vendor` is OpenSlide's name for its format, if it has one."""
    from wsinorm.io.readers.openslide import convert_open_errors

    with (
        convert_open_errors(vendor, lambda: tiff_pages.is_intact_tiff(path)),
        tiff_pages.open_tiff(path) as tiff,
        _convert_header_errors(),
    ):
        if vendor == "aperio" and not tiff.is_ome:
            slide = _open_with_openslide(path, tiff)
            if slide is not None:
                check_single_scene(scene)
                return slide
        scans = tiff_pages.list_tiff_scans(tiff)
        scan = select_scan(scans, scene)
        # OpenSlide and Pillow can read only the image in the first page.
        if len(scans) == 1 and scan.levels[0].pages == [tiff.pages.first]:
            slide = _open_first_page(path, tiff, vendor, scan)
            if slide is not None:
                return slide
        return _orient_plain_image(TiffSlide(path, tiff, scan), scan.levels[0].pages[0].keyframe)


def _open_first_page(path: str, tiff: TiffFile, vendor: str | None, scan: Series) -> Slide | None:
    """Open `scan` with OpenSlide, or with Pillow if it has a palette or is CMYK. Return None if neither applies."""
    first_page = tiff.pages.first
    if vendor and not tiff.is_ome and not tiff.is_qpi:
        slide = _open_with_openslide(path, tiff)
        if slide is not None:
            # OpenSlide reads only the resolution tags of an SVS from a vendor other than Aperio.
            svs_mpp, _ = tiff_pages.parse_svs_description(first_page.description)
            mpp = svs_mpp or slide.info.mpp or scan.mpp
            objective_power = slide.info.objective_power or scan.objective_power
            slide.info = replace(slide.info, mpp=mpp, objective_power=objective_power)
            return slide
    if first_page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED):
        return open_image_slide(path)
    return None


def _open_with_openslide(path: str, tiff: TiffFile) -> Slide | None:
    """Return None if OpenSlide rejects the file, or would misread it.

    OpenSlide truncates 16-bit samples, treats any fourth sample as alpha, and trusts a wrong photometric tag.
    """
    import openslide

    from wsinorm.io.readers.openslide import OpenSlideReader

    first_page = tiff.pages.first
    is_rgb = first_page.samplesperpixel == 3
    is_rgba = first_page.samplesperpixel == 4 and any(first_page.extrasamples)
    if not (is_rgb or is_rgba) or first_page.bitspersample != 8 or first_page.imagedepth != 1:
        return None
    if tiff_pages.is_ycbcr_tagged_rgb(path, first_page):
        return None
    candidates = []
    spacings = {}
    for page in tiff.pages:
        if page.keyframe.is_tiled and page.keyframe.planarconfig == PLANARCONFIG.CONTIG:
            image = tiff_pages.create_page_tiles(path, page)[0]
            candidates.append(image)
            spacings[image.size] = tiff_pages.get_tag_spacing(page)
    try:
        return OpenSlideReader(path, candidates, spacings=spacings)
    except openslide.OpenSlideError as error:
        logger.debug("OpenSlide cannot open %s: %s", path, error)
        return None


def _orient_plain_image(slide: TiffSlide, page: TiffPage) -> Slide:
    """Apply the orientation tag of a plain image, as viewers do. They ignore it for a slide."""
    if not file_types.is_plain_page(page):
        return slide
    orientation = page.tags.valueof(ORIENTATION_TAG, 1)
    if orientation == 1:
        return slide
    oriented_slide = apply_orientation(slide.read(slide.size.region), slide.info.format, slide.mpp, orientation)
    oriented_slide.icc_profile = slide.icc_profile
    return oriented_slide


def open_remote_tiff_slide(url: str, scene: int | None) -> Slide:
    """Open a scene of a tiled TIFF at `url`. Formats that need OpenSlide are rejected, as it reads only local files."""
    with pin_version(url) as pinned_url:
        suffix = file_types.get_suffix(pinned_url)
        if suffix in LOCAL_ONLY_SUFFIXES:
            raise _create_local_only_error(f"a {suffix} file")
        with convert_access_errors(pinned_url):
            tiff = tiff_pages.open_tiff(pinned_url)
        with tiff, _convert_header_errors():
            if tiff.is_ndpi or tiff.is_scn or tiff.is_bif or tiff.is_philips or "MedScan" in tiff.pages.first.software:
                raise _create_local_only_error("this scanner's TIFF variant")
            scan = select_scan(tiff_pages.list_tiff_scans(tiff), scene)
            if not scan.is_tiled:
                raise _create_local_only_error("a TIFF without tiles")
            slide = TiffSlide(pinned_url, tiff, scan)
            if tiff.is_svs:
                slide.info = replace(slide.info, format="aperio")
            return slide


def _create_local_only_error(file_description: str) -> UnsupportedInputError:
    return UnsupportedInputError(
        f"{file_description} needs a local file; only SVS, tiled TIFF and OME-Zarr are read from a URL. "
        "Copy it to a disk, or mount the store."
    )


@contextmanager
def _convert_header_errors() -> Iterator[None]:
    try:
        yield
    except WsinormError:
        raise
    except tiff_pages.TIFF_PARSE_ERRORS as error:
        raise DamagedFileError(f"the file's header is damaged ({error}). Copy the file again.") from error


def list_tiff_scene_sizes(path: str) -> list[Size]:
    """Return the level-0 size of each scan, or an empty list for a file with one page or in a vendor's format."""
    import openslide

    with open_tiff_quietly(open_header_source(path)) as tiff:
        if len(tiff.pages) <= 1:
            return []
        if tiff.is_ome or storage.is_url(path) or openslide.OpenSlide.detect_format(path) in (None, "generic-tiff"):
            return [scan.size for scan in tiff_pages.list_tiff_scans(tiff)]
    return []


class TiffSlide(Slide):
    """One scan of a TIFF or OME-TIFF file, with its pyramid, decoded without OpenSlide."""

    def __init__(self, path: str, tiff: TiffFile, scan: Series) -> None:
        reject_fluorescence(scan.fluorescence_evidence)
        axis_lengths, level0_pages = scan.levels[0]
        if any(page is None or page.parent is not tiff for page in level0_pages):
            raise UnsupportedInputError("the image's channels are in other files. Export it as one OME-TIFF file.")
        keyframe = level0_pages[0].keyframe
        channel_count = prod(length for axis, length in axis_lengths.items() if axis not in "yx")
        _check_decodable_rgb(scan, keyframe, channel_count)

        #: For each level, one image with all channels, or one image per channel.
        self._planes_by_level: list[list[TiledImage]] = []
        for level in scan.levels:
            planes = []
            for page in level.pages:
                planes += tiff_pages.create_page_tiles(path, page)
            self._planes_by_level.append(planes)
        first_plane = self._planes_by_level[0][0]

        def read_largest_tile() -> NDArray[Any]:
            samples, _ = self._read_samples(first_plane.find_largest_tile(), 0)
            if samples is None:
                raise ValueError("level 0 has no tiles")
            return samples

        has_alpha = keyframe.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED if keyframe.extrasamples else None
        self._channel_layout = detect_channel_layout(scan, channel_count, keyframe.dtype, read_largest_tile, has_alpha)
        self.icc_profile = keyframe.iccprofile
        self.tile_byte_counts = first_plane.tile_byte_counts if keyframe.is_tiled else None
        info = SlideInfo(
            format="ome-tiff" if tiff.is_ome else "tiff",
            levels=tuple(planes[0].size for planes in self._planes_by_level),
            mpp=scan.mpp,
            objective_power=scan.objective_power,
            tile_side=keyframe.tilewidth or None,
        )
        spacings = [tiff_pages.get_tag_spacing(level.pages[0]) for level in scan.levels]
        self.info = remove_level_padding(info, spacings, Size(keyframe.tilewidth, keyframe.tilelength))

    @override
    @contextmanager
    def prefetch(self, regions: Iterable[Region], level: int = 0) -> Iterator[None]:
        planes = self._planes_by_level[level]
        with ExitStack() as stack:
            for plane, plane_regions in zip(planes, tee(regions, len(planes)), strict=True):
                stack.enter_context(plane.prefetch(plane_regions))
            yield

    def _read_samples(self, region: Region, level: int) -> tuple[NDArray[Any] | None, UInt8Array | None]:
        """Return all channels, shape (height, width, channels), and alpha, as `TiledImage.read` does."""
        results = [plane.read(region) for plane in self._planes_by_level[level]]
        plane_samples = [samples for samples, _ in results if samples is not None]
        if len(plane_samples) < len(results):
            return None, None
        if len(results) == 1:
            return results[0]
        _, scanned_alpha = results[0]
        return np.concatenate(plane_samples, axis=-1), scanned_alpha

    def _read(self, region: Region, level: int) -> Pixels:
        samples, scanned_alpha = self._read_samples(region, level)
        if samples is None:
            return create_transparent_pixels(region)
        rgb, alpha = self._channel_layout.to_pixels(samples)
        if scanned_alpha is None:
            return Pixels(rgb, alpha)
        if alpha is None:
            return Pixels(rgb, scanned_alpha)
        return Pixels(rgb, scanned_alpha & alpha)


def _check_decodable_rgb(scan: Series, keyframe: TiffPage, channel_count: int) -> None:
    """Raise `UnsupportedInputError` unless `scan` is one RGB or RGBA image in a compression that tifffile decodes."""
    axis_lengths = scan.levels[0].axis_lengths
    if keyframe.photometric == PHOTOMETRIC.RGB or keyframe.compression == COMPRESSION.JPEG:
        is_color = True
    else:
        is_color = keyframe.photometric == PHOTOMETRIC.MINISBLACK and (channel_count == 3 or len(scan.channels) == 4)
    has_one_channel_axis = channel_count in (axis_lengths.get("s"), axis_lengths.get("c"))
    if channel_count not in (3, 4) or not has_one_channel_axis or not is_color:
        raise create_not_rgb_error(axis_lengths)
    if keyframe.compression not in tifffile.TIFF.DECOMPRESSORS:
        compression_name = getattr(keyframe.compression, "name", keyframe.compression)
        raise UnsupportedInputError(
            f"wsinorm cannot decode the file's compression ({compression_name}). Export it with JPEG or Deflate."
        )

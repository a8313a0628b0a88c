"""The scans among a file's images, as opposed to its label, its macro image and downsampled copies of a scan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wsinorm._utils.geometry import Region, Size
from wsinorm.errors import InvalidArgumentError, Parameter, UnsupportedInputError
from wsinorm.io.readers.slide import Mpp

#: The end of an associated image's name. The start is often the file's name, which may contain any word.
_ASSOCIATED_IMAGE_NAME = re.compile(
    r"(^|[\W_])(label|macro|thumbnail|overview|preview|barcode)([ _]?image)?[\W\d]*$", re.IGNORECASE
)
#: Limits on the width and height in pixels, and on the pixel size in micrometers, of a photograph of the whole slide.
MAX_MACRO_LENGTH = 6000
MIN_MACRO_MPP = 4.0
#: An image is coarser than another if their sizes or their pixel sizes differ by more than this factor.
MIN_DOWNSAMPLE = 1.2
MAX_LISTED_SCENES = 20


@dataclass(frozen=True)
class Series:
    """One image of a file, as the file's metadata describes it."""

    size: Size
    name: str = ""
    mpp: Mpp | None = None
    objective_power: float | None = None
    #: The number of bits of a sample that are used.
    significant_bits: int | None = None
    #: Each channel's name and its color as RRGGBB. Either may be empty.
    channels: tuple[tuple[str, str], ...] = ()
    is_tiled: bool = True
    #: Whether the metadata declares it as a separate image. An undeclared TIFF page may be a level of another.
    is_declared: bool = True
    scanned_region: Region | None = None
    #: The part of the metadata that marks it as fluorescence, if any.
    fluorescence_evidence: str | None = None
    #: Each level's pixel spacing along x and y, if the metadata lists them.
    level_spacings: tuple[tuple[float, float] | None, ...] = ()
    #: A `TiffLevel` or an `ArrayLevel` for each level, depending on the reader.
    levels: Sequence[Any] = ()


def filter_scans(images: Sequence[Series]) -> list[Series]:
    """Return the scans among a file's `images`. Raise `UnsupportedInputError` if there is none."""
    if len(images) == 1:
        return list(images)
    candidates = [image for image in images if not _ASSOCIATED_IMAGE_NAME.search(image.name)]
    if not candidates:
        raise UnsupportedInputError(
            "the file contains no scan, only associated images such as a label. Export the scan itself."
        )
    main_scan = max(candidates, key=_rank_candidate)
    return [image for image in candidates if image is main_scan or not _is_associated_image(image, main_scan)]


def _rank_candidate(image: Series) -> tuple[bool, bool, int]:
    """Return a sort key that is greatest for the image most likely to be a scan."""
    has_microscope_mpp = image.mpp is not None and image.mpp[0] < MIN_MACRO_MPP
    return has_microscope_mpp, image.is_tiled, image.size.area


def _is_associated_image(image: Series, main_scan: Series) -> bool:
    """Return whether `image` is a macro image or a downsampled copy of `main_scan`."""
    size_ratio = main_scan.size.width / image.size.width
    is_downsampled_copy = False
    if size_ratio > MIN_DOWNSAMPLE:
        height_error = abs(main_scan.size.height / size_ratio - image.size.height)
        is_downsampled_copy = height_error <= 2 + image.size.height / 100
    # This ignores the pixel size, because writers often repeat level 0's resolution on every level.
    if is_downsampled_copy and not image.is_declared:
        return True
    if image.mpp and main_scan.mpp:
        mpp_ratio = image.mpp[0] / main_scan.mpp[0]
        has_same_extent = is_downsampled_copy and abs(mpp_ratio / size_ratio - 1) < 0.05
        return mpp_ratio > MIN_DOWNSAMPLE and (image.mpp[0] >= MIN_MACRO_MPP or has_same_extent)
    lacks_scan_properties = main_scan.mpp is not None or (main_scan.is_tiled and not image.is_tiled)
    return lacks_scan_properties and (is_downsampled_copy or max(image.size) <= MAX_MACRO_LENGTH)


def resolve_scene_number(sizes: Sequence[Size], scene: int | None) -> int | None:
    """Validate `scene` against the `sizes` of a file's scans.

    Return the scene's number, from 1, or None if the file has only one scan.
    """
    if len(sizes) <= 1:
        check_single_scene(scene)
        return None
    if scene is not None and 1 <= scene <= len(sizes):
        return scene
    descriptions = []
    for number, size in enumerate(sizes[:MAX_LISTED_SCENES], start=1):
        descriptions.append(f"{number}: {size.width} x {size.height} px")
    raise InvalidArgumentError(
        t"the file contains {len(sizes)} scenes ({'; '.join(descriptions)}). Choose one with {Parameter('scene')}."
    )


def check_single_scene(scene: int | None) -> None:
    """Raise `InvalidArgumentError` unless `scene` is valid for a file with one scan."""
    if scene not in (None, 1):
        raise InvalidArgumentError(
            t"the file contains one scan, so it has no scene {scene}. Omit {Parameter('scene')}."
        )


def select_scan(scans: Sequence[Series], scene: int | None) -> Series:
    """Return the scan with the number `scene`, which may be None if there is only one."""
    scene_number = resolve_scene_number([scan.size for scan in scans], scene) or 1
    return scans[scene_number - 1]

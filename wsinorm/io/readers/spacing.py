"""Pixel spacing: its numbers and units in a file, and the level sizes that it implies.

Some pyramids have levels that are padded to whole tiles, so that only the spacing gives a level's downsample.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from wsinorm._utils.geometry import Size
from wsinorm.io.readers.slide import PLAUSIBLE_MPP, Mpp, SlideInfo

#: A level's pixel spacing along x and y, in any unit that all levels share.
type Spacing = tuple[float, float]

#: Writers round a level's size in different ways, by up to this many pixels.
SIZE_TOLERANCE = 2
#: Spacings are stored with few digits. A ratio within this fraction of an integer is that integer.
SPACING_TOLERANCE = 0.02
#: A level is padded by at most one tile, or by this many pixels if its tiles are smaller.
MAX_PADDING = 1024

_MICROMETERS_PER_UNIT = {
    **dict.fromkeys(("nanometer", "nm"), 1e-3),
    **dict.fromkeys(("micrometer", "micron", "um"), 1.0),
    # The micro sign, the Greek letter, ImageJ's escape for the micro sign, and its UTF-8 bytes decoded as Latin-1.
    **dict.fromkeys(("µm", "μm", "\\u00b5m", "âµm"), 1.0),
    **dict.fromkeys(("millimeter", "mm"), 1e3),
    **dict.fromkeys(("centimeter", "cm"), 1e4),
    **dict.fromkeys(("meter", "m"), 1e6),
    **dict.fromkeys(("inch", "in"), 25400.0),
}


def parse_positive_number(value: object) -> float | None:
    """Return `value` as a float, or None unless it is a positive, finite number."""
    try:
        number = float(str(value).replace(",", "."))  # Some scanners write their locale's decimal comma.
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def convert_to_micrometers(length: object, unit: object) -> float | None:
    """Return `length` in micrometers, or None if it is not a positive number or `unit` is unknown."""
    unit_name = str(unit).strip().lower().replace("metre", "meter")
    if len(unit_name) > 3:  # Only a full name has a plural: "ms" is not meters.
        unit_name = unit_name.removesuffix("s")
    number = parse_positive_number(length)
    if number is None or unit_name not in _MICROMETERS_PER_UNIT:
        return None
    return number * _MICROMETERS_PER_UNIT[unit_name]


def parse_mpp(x_value: float | str | None, y_value: float | str | None) -> Mpp | None:
    """Return a file's pixel size in micrometers, or None if it is missing or a placeholder."""
    x_mpp = parse_positive_number(x_value) or 0
    y_mpp = parse_positive_number(y_value) or 0
    min_mpp, max_mpp = PLAUSIBLE_MPP
    if min_mpp <= x_mpp <= max_mpp and min_mpp <= y_mpp <= max_mpp:
        return x_mpp, y_mpp
    return None


def remove_level_padding(info: SlideInfo, spacings: Sequence[Spacing | None], tile_size: Size) -> SlideInfo:
    """Return `info` with `stated_downsamples` set and the coarse levels cropped, if its levels are padded.

    Return `info` unchanged if `spacings`, one per level, agree with the level sizes. Do the same if padding cannot
    explain the difference: some writers repeat level 0's spacing on every level, or assume a factor of 2.
    """
    if min(tile_size) < 1:
        return info
    downsamples = [1.0]
    cropped_sizes = [info.size]
    is_padded = False
    for size, spacing in zip(info.levels[1:], spacings[1:], strict=True):
        ratio = _compute_spacing_ratio(spacing, spacings[0])
        if ratio is None:
            return info
        downsample = ratio
        if abs(ratio / round(ratio) - 1) <= SPACING_TOLERANCE:
            downsample = float(round(ratio))
        if not _matches_size(size, info.size, ratio) and not _matches_size(size, info.size, downsample):
            axes = zip(size, info.size, tile_size, strict=True)
            if not all(_is_explained_by_padding(*lengths, downsample) for lengths in axes):
                return info
            is_padded = True
        width = min(size.width, max(int(info.size.width / downsample), 1))
        height = min(size.height, max(int(info.size.height / downsample), 1))
        downsamples.append(downsample)
        cropped_sizes.append(Size(width, height))
    if not is_padded:
        return info
    return replace(info, levels=tuple(cropped_sizes), stated_downsamples=tuple(downsamples))


def _compute_spacing_ratio(spacing: Spacing | None, level0_spacing: Spacing | None) -> float | None:
    """Return None if a spacing is unknown, the axes disagree, or the level is not coarser than level 0."""
    if spacing is None or level0_spacing is None:
        return None
    x_ratio = spacing[0] / level0_spacing[0]
    y_ratio = spacing[1] / level0_spacing[1]
    if 1 + SPACING_TOLERANCE < x_ratio < 2**31 and abs(y_ratio / x_ratio - 1) <= SPACING_TOLERANCE:
        return (x_ratio + y_ratio) / 2
    return None


def _matches_size(size: Size, level0_size: Size, downsample: float) -> bool:
    width_error = abs(size.width - level0_size.width / downsample)
    height_error = abs(size.height - level0_size.height / downsample)
    return max(width_error, height_error) <= SIZE_TOLERANCE


def _is_explained_by_padding(length: int, level0_length: int, tile_length: int, downsample: float) -> bool:
    """Check one axis. A level is longer than expected if it is padded, and shorter if only level 0 is."""
    excess = length - level0_length / downsample
    if excess > SIZE_TOLERANCE:
        return length % tile_length == 0 and excess <= max(tile_length, MAX_PADDING)
    if excess < -SIZE_TOLERANCE:
        return level0_length % tile_length == 0 and -excess * downsample < tile_length
    return True

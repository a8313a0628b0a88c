"""Parse the HDF5 coordinate files of CLAM, TRIDENT and STAMP, and validate them against a slide.

All three write a dataset `coords` of top-left corners, but its unit depends on the program:

- CLAM's create_patches_fp.py: level-0 pixels, with `patch_size` and `patch_level` on `coords`.
- CLAM's create_patches.py: pixels of the stored patches, with the attributes on `imgs`.
- TRIDENT: level-0 pixels, with `patch_size`, `patch_size_level0` and the magnifications on `coords`.
- STAMP 2: micrometers, with `unit` and the tile size on the root group.

CLAM's feature files copy either kind of CLAM coordinates without any attribute, and STAMP 1 used a third unit, also
without attributes. A file that matches no layout above is therefore rejected.
"""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.errors import DamagedFileError, InputError, InputNotFoundError, Parameter, UnsupportedInputError
from wsinorm.io.readers.slide import SlideInfo

type Attributes = Mapping[str, Any]

ARRAY_REMEDY = "Pass the patch corners as an array of level-0 x and y instead, with size and mpp."
FILE_REMEDY = "Pass a coordinate file from CLAM, TRIDENT or STAMP."
PAIRING_REMEDY = "Check that coords and slides are in the same order."
MICROMETER_UNITS = frozenset({"um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "micron", "microns"})
PIXEL_UNITS = frozenset({"px", "pixel", "pixels"})
#: A nominal magnification corresponds to about this pixel size in micrometers, divided by the magnification.
MPP_AT_1X = 10.0
#: Scanners' pixel sizes differ from the nominal one by less than this factor.
MAGNIFICATION_TOLERANCE = 1.6

_SLIDE_ATTRIBUTES = frozenset({"unit", "level0_width", "level0_height"})
_LEVEL_ATTRIBUTES = frozenset({"patch_level", "downsample", "level_dim", "downsampled_level_dim"})
_SCALE_ATTRIBUTES = frozenset(
    {"patch_size", "patch_size_level0", "level0_magnification", "target_magnification", "custom_downsample"}
)
_STAMP_ATTRIBUTES = frozenset({"tile_size", "tile_size_um", "tile_size_px"})
#: An unsupported attribute whose name matches may change the meaning of the coordinates.
_GEOMETRY_NAME = re.compile(
    r"unit|level|mpp|micron|spacing|scale|downsample|magnification|resolution|(patch|tile|pixel)_size|offset|origin$",
    re.IGNORECASE,
)


class CoordinateFile(NamedTuple):
    """The contents of a coordinate file, converted to the level-0 pixels of one slide."""

    #: Shape (n, 2), as x and y.
    level0_corners: NDArray[Any]
    #: The width and height of a patch in level-0 pixels.
    level0_patch_size: float
    #: The width and height of a patch in its own pixels, or None if the file does not state it.
    patch_size: int | None
    #: The pyramid level to read.
    level: int = 0


def read_coordinate_file(path: str, info: SlideInfo) -> CoordinateFile:
    """Read `path`. Raise InputError if its meaning is ambiguous, or if it does not match the slide in `info`."""
    import h5py

    try:
        with h5py.File(path) as file:
            if not isinstance(file.get("coords"), h5py.Dataset):
                raise UnsupportedInputError(f"the file has no dataset 'coords'. {FILE_REMEDY}")
            coords = np.asarray(file["coords"][()])
            attributes = _merge_attributes(file.attrs, file["coords"].attrs)
            bag_shape = None
            if isinstance(file.get("imgs"), h5py.Dataset) and "patch_level" in file["imgs"].attrs:
                bag_shape = file["imgs"].shape
                attributes = _merge_attributes(attributes, file["imgs"].attrs)
    except OSError as error:
        if not os.path.exists(path):
            raise InputNotFoundError(f"there is no such file. {FILE_REMEDY}") from error
        raise DamagedFileError(f"it is not an HDF5 file, or is damaged. {FILE_REMEDY}") from error

    if coords.size == 0:
        coords = np.empty((0, 2), np.int64)
    if coords.shape[1:] != (2,) or coords.dtype.kind not in "uif":
        raise UnsupportedInputError(
            f"'coords' must be numbers of shape (n, 2), got {coords.dtype} of shape {coords.shape}."
        )
    _check_slide_size(attributes, info)

    unit = _get_unit(attributes)
    if unit in MICROMETER_UNITS:
        return _convert_stamp_coordinates(coords, attributes, info)
    if unit not in PIXEL_UNITS:
        raise UnsupportedInputError(f"unit must be 'um' or 'px', got {unit!r}. {ARRAY_REMEDY}")
    if bag_shape is not None:
        return _convert_bag_coordinates(coords, attributes, bag_shape, info)
    return _convert_level0_coordinates(coords, attributes, info)


def _convert_level0_coordinates(coords: NDArray[Any], attributes: Attributes, info: SlideInfo) -> CoordinateFile:
    """Convert a file from create_patches_fp.py or TRIDENT. If it states the scale in several ways, all must agree."""
    _reject_unsupported_attributes(attributes, _LEVEL_ATTRIBUTES | _SCALE_ATTRIBUTES)
    if "patch_size" not in attributes:
        raise UnsupportedInputError(
            f"the file states no unit or patch_size, so its coordinates may not be level-0 pixels. {ARRAY_REMEDY} "
            "For a feature file of CLAM, you can also pass the patch file that it was extracted from."
        )
    if "custom_downsample" in attributes and _get_number(attributes, "custom_downsample") != 1:
        raise UnsupportedInputError(
            f"custom_downsample={attributes['custom_downsample']} is not supported. {ARRAY_REMEDY}"
        )

    patch_size = _get_integer(attributes, "patch_size")
    level = _get_level(attributes, info)
    if "downsampled_level_dim" in attributes:
        _check_level_size(attributes, "downsampled_level_dim", level, info)

    level0_sizes = {}
    if "patch_size_level0" in attributes:
        level0_sizes["patch_size_level0"] = _get_number(attributes, "patch_size_level0")
    if "level0_magnification" in attributes and "target_magnification" in attributes:
        downsample = _get_number(attributes, "level0_magnification") / _get_number(attributes, "target_magnification")
        level0_sizes["the magnifications"] = patch_size * downsample
    if "patch_level" in attributes:
        level0_sizes["patch_level"] = patch_size * info.get_downsample(level)
    if not level0_sizes:
        raise UnsupportedInputError(
            f"the file states patch_size={patch_size}, but no patch_level or patch_size_level0. {ARRAY_REMEDY}"
        )

    level0_patch_size = next(iter(level0_sizes.values()))
    # TRIDENT rounds patch_size_level0 down, and a level's downsample is only close to an integer.
    if not np.allclose(list(level0_sizes.values()), level0_patch_size, rtol=0.005, atol=1):
        conflict = " and ".join(f"{size:g} by {name}" for name, size in level0_sizes.items())
        raise UnsupportedInputError(
            f"the attributes disagree on the patch size in level-0 pixels: {conflict}. {ARRAY_REMEDY}"
        )
    _check_magnification(attributes, level0_patch_size / patch_size, info)
    return CoordinateFile(coords, level0_patch_size, patch_size, level)


def _convert_bag_coordinates(
    coords: NDArray[Any], attributes: Attributes, bag_shape: tuple[int, ...], info: SlideInfo
) -> CoordinateFile:
    """Convert a bag from create_patches.py, which stores ``level0_xy // (int(downsample) * custom_downsample)``."""
    _reject_unsupported_attributes(attributes, _LEVEL_ATTRIBUTES)
    if len(bag_shape) != 4 or bag_shape[1] != bag_shape[2]:
        raise UnsupportedInputError(
            f"'imgs' must have shape (n, size, size, channels), got {bag_shape}. {ARRAY_REMEDY}"
        )
    patch_size = bag_shape[1]
    level = _get_level(attributes, info)
    level_size = np.array(info.levels[level])

    # The bag records custom_downsample, which is 1 or 2, only through downsampled_level_dim.
    custom_downsample = 1
    if "downsampled_level_dim" in attributes:
        downsampled_size = _get_pair(attributes, "downsampled_level_dim")
        if np.allclose(downsampled_size, level_size // 2, rtol=0, atol=1):
            custom_downsample = 2
        else:
            _check_level_size(attributes, "downsampled_level_dim", level, info)

    downsample = np.array(info.size) / level_size
    if "downsample" in attributes:
        downsample = _get_pair(attributes, "downsample")
    level0_corners = coords * np.floor(downsample) * custom_downsample
    return CoordinateFile(
        level0_corners, patch_size * custom_downsample * info.get_downsample(level), patch_size, level
    )


def _convert_stamp_coordinates(coords: NDArray[Any], attributes: Attributes, info: SlideInfo) -> CoordinateFile:
    """Convert micrometers to level-0 pixels. STAMP applies the horizontal pixel size to both axes."""
    _reject_unsupported_attributes(attributes, _STAMP_ATTRIBUTES)
    # STAMP 2.1 renamed tile_size to tile_size_um.
    tile_sizes_um = {_get_number(attributes, name) for name in ("tile_size_um", "tile_size") if name in attributes}
    if len(tile_sizes_um) != 1:
        raise UnsupportedInputError(
            f"the coordinates are in micrometers, but tile_size_um is not defined. {ARRAY_REMEDY}"
        )
    if info.mpp is None:
        raise InputError(
            t"the coordinates are in micrometers, but the slide's pixel size is unknown. "
            t"Pass {Parameter('source_mpp')}."
        )
    patch_size = _get_integer(attributes, "tile_size_px") if "tile_size_px" in attributes else None
    level0_corners = np.rint(coords.astype(np.float64) / info.mpp[0])
    return CoordinateFile(level0_corners, tile_sizes_um.pop() / info.mpp[0], patch_size)


def _get_level(attributes: Attributes, info: SlideInfo) -> int:
    """Return `patch_level`, after checking that the slide has that level with the stated size and downsample."""
    level = _get_integer(attributes, "patch_level", minimum=0) if "patch_level" in attributes else 0
    if level >= len(info.levels):
        raise InputError(f"patch_level is {level}, but the slide has {len(info.levels)} levels. {PAIRING_REMEDY}")
    if "level_dim" in attributes:
        _check_level_size(attributes, "level_dim", level, info)
    if "downsample" in attributes:
        downsample = _get_pair(attributes, "downsample")
        if not np.allclose(downsample, np.divide(info.size, info.levels[level]), rtol=0.01):
            raise InputError(
                f"the file was made for a slide whose level {level} has downsample {downsample[0]:g}, "
                f"but this slide's has {info.get_downsample(level):g}. {PAIRING_REMEDY}"
            )
    return level


def _check_level_size(attributes: Attributes, name: str, level: int, info: SlideInfo) -> None:
    width, height = _get_pair(attributes, name)
    actual = info.levels[level]
    # Writers round a reduced level's size in either direction.
    if not np.allclose((width, height), actual, rtol=0, atol=1 if level else 0):
        raise InputError(
            f"the file was made for a slide whose level {level} is {width:.0f} x {height:.0f} px ({name}), "
            f"but this slide's is {actual.width} x {actual.height} px. {PAIRING_REMEDY}"
        )


def _check_slide_size(attributes: Attributes, info: SlideInfo) -> None:
    for name, actual in zip(("level0_width", "level0_height"), info.size, strict=True):
        if name in attributes and _get_integer(attributes, name) != actual:
            raise InputError(
                f"the file was made for a slide with {name}={attributes[name]}, "
                f"but this slide is {info.size.width} x {info.size.height} px. {PAIRING_REMEDY}"
            )


def _check_magnification(attributes: Attributes, downsample: float, info: SlideInfo) -> None:
    """Compare the stated magnification with the slide's, unless the exact slide size has already matched.

    `downsample` is the number of level-0 pixels per patch pixel.
    """
    if "level0_width" in attributes and "level0_height" in attributes:
        return
    if "level0_magnification" in attributes:
        declared = _get_number(attributes, "level0_magnification")
    elif "target_magnification" in attributes:
        declared = _get_number(attributes, "target_magnification") * downsample
    else:
        return
    # TRIDENT also derives the magnification from the pixel size if there is one.
    actual = MPP_AT_1X / info.mpp[0] if info.mpp else info.objective_power
    if actual and max(declared / actual, actual / declared) > MAGNIFICATION_TOLERANCE:
        raise InputError(
            f"the file was made for a slide at {declared:g}x magnification, but this slide is at about {actual:.0f}x. "
            f"{PAIRING_REMEDY}"
        )


def _reject_unsupported_attributes(attributes: Attributes, supported: frozenset[str]) -> None:
    for name in sorted(attributes.keys() - supported - _SLIDE_ATTRIBUTES):
        if _GEOMETRY_NAME.search(name):
            raise UnsupportedInputError(
                f"the attribute {name}={attributes[name]} may change the meaning of the coordinates, "
                f"and is not supported in this file layout. {ARRAY_REMEDY}"
            )


def _merge_attributes(first: Attributes, second: Attributes) -> dict[str, Any]:
    for name in sorted(first.keys() & second.keys()):
        if _GEOMETRY_NAME.search(name) and not np.array_equal(first[name], second[name]):
            raise UnsupportedInputError(
                f"the file states {name} twice, as {first[name]} and {second[name]}. {ARRAY_REMEDY}"
            )
    return {**first, **second}


def _get_unit(attributes: Attributes) -> str:
    unit = attributes.get("unit", "um" if "tile_size_um" in attributes else "px")
    text = unit.decode(errors="replace") if isinstance(unit, bytes) else str(unit)
    return text.strip().lower()


def _get_values(attributes: Attributes, name: str, max_count: int) -> NDArray[np.float64]:
    values = np.ravel(attributes[name])
    if values.dtype.kind not in "uif" or not 1 <= len(values) <= max_count or not np.isfinite(values).all():
        expected = "one number" if max_count == 1 else "one or two numbers"
        raise UnsupportedInputError(f"{name} must be {expected}, got {values.tolist()}. {ARRAY_REMEDY}")
    return values.astype(np.float64)


def _get_pair(attributes: Attributes, name: str) -> NDArray[np.float64]:
    return np.broadcast_to(_get_values(attributes, name, 2), 2)


def _get_number(attributes: Attributes, name: str) -> float:
    value = _get_values(attributes, name, 1).item()
    if value <= 0:
        raise UnsupportedInputError(f"{name} must be positive, got {value:g}. {ARRAY_REMEDY}")
    return value


def _get_integer(attributes: Attributes, name: str, minimum: int = 1) -> int:
    value = _get_values(attributes, name, 1).item()
    if value < minimum or not value.is_integer():
        raise UnsupportedInputError(f"{name} must be an integer of at least {minimum}, got {value:g}. {ARRAY_REMEDY}")
    return int(value)

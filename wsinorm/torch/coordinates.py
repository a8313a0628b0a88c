"""Determine the positions of a slide's patches: from a grid over its tissue, an array, or a coordinate file."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wsinorm.engine.fit import compute_tissue_masks
from wsinorm.errors import InvalidArgumentError, Parameter, prefix_errors
from wsinorm.io import storage
from wsinorm.io.readers.resample import compute_resampling_scale, resample_to_mpp
from wsinorm.io.readers.slide import Slide
from wsinorm.sampling.regions import compute_tissue_grid
from wsinorm.torch.coordinate_files import read_coordinate_file

DEFAULT_PATCH_SIZE = 256
DEFAULT_MIN_TISSUE = 0.5
#: `mpp` may be the nominal pixel size of a coordinate file's patches, such as 0.5 for 0.46.
MPP_TOLERANCE = 0.1

#: One slide's entry in `coords`: level-0 corners of shape (n, 2), a coordinate file, or None to tile its tissue.
type SlideCoords = np.ndarray | storage.PathOrUrl | None


class PatchLayout(NamedTuple):
    """The positions and the resolution of one slide's patches."""

    #: The top-left corners, of shape (n, 2), as x and y in level-0 pixels.
    corners: NDArray[np.int32]
    #: The width and height of a patch in its own pixels.
    size: int
    #: The pyramid level to read.
    level: int = 0
    #: Level-0 pixels per patch pixel, in x and y, or None to read the level without resampling.
    scale: tuple[float, float] | None = None


def check_tiling_options(coords: Sequence[SlideCoords], stride: int | None, min_tissue: float | None) -> None:
    """Raise InvalidArgumentError if `stride` or `min_tissue` cannot apply. `coords` has one entry per slide."""
    if min_tissue is not None and not 0 <= min_tissue <= 1:
        raise InvalidArgumentError(t"{Parameter('min_tissue')} must be between 0 and 1, got {min_tissue}.")
    if any(entry is None for entry in coords):
        return
    for name, value in (("stride", stride), ("min_tissue", min_tissue)):
        if value is not None:
            raise InvalidArgumentError(
                t"{Parameter(name, value)} applies only to slides without coords, and there are none. Omit it."
            )


def create_patch_layout(
    slide: Slide, coords: SlideCoords, size: int | None, mpp: float | None, stride: int | None, min_tissue: float | None
) -> PatchLayout:
    """Return the layout of one slide's patches. The parameters are those of `Patches`."""
    if isinstance(coords, str | os.PathLike):
        with prefix_errors(os.fspath(coords)):
            return _load_patch_layout(slide, storage.normalize_path(coords), size, mpp)

    size = size or DEFAULT_PATCH_SIZE
    scale = compute_resampling_scale(slide.info, mpp)
    if coords is None:
        if min_tissue is None:
            min_tissue = DEFAULT_MIN_TISSUE
        masks = compute_tissue_masks(slide)
        resampled_size = resample_to_mpp(slide, mpp).size
        grid = compute_tissue_grid(masks, resampled_size, scale, size, stride or size, min_tissue)
        coords = np.rint(grid * scale)
    return PatchLayout(_validate_corners(slide, coords), size, scale=scale)


def _load_patch_layout(slide: Slide, path: str, size: int | None, mpp: float | None) -> PatchLayout:
    """Load a coordinate file. If `size` differs from the file's, the same tissue is resampled to `size`."""
    file = read_coordinate_file(path, slide.info)
    corners = _validate_corners(slide, file.level0_corners)
    requested_scale = None if mpp is None else compute_resampling_scale(slide.info, mpp)[0]
    size = size or file.patch_size
    if size is None:
        size = max(round(file.level0_patch_size / requested_scale), 1) if requested_scale else DEFAULT_PATCH_SIZE

    scale = file.level0_patch_size / size
    if mpp and requested_scale and not np.isclose(requested_scale, scale, rtol=MPP_TOLERANCE):
        file_mpp = mpp * scale / requested_scale
        raise InvalidArgumentError(
            t"its patches have {file_mpp:.3g} um/px at size {size}, not {mpp:g}. Omit {Parameter('mpp')}."
        )
    if np.isclose(scale, slide.info.get_downsample(file.level), rtol=1e-9):
        return PatchLayout(corners, size, file.level)
    return PatchLayout(corners, size, file.level, (scale, scale))


def _validate_corners(slide: Slide, coords: ArrayLike) -> NDArray[np.int32]:
    """Return `coords` as level-0 corners of shape (n, 2). Raise if they are not integers, or lie outside `slide`."""
    corners = np.asarray(coords) if np.size(coords) else np.empty((0, 2))
    if corners.shape[1:] != (2,) or corners.dtype.kind not in "uif" or (corners % 1 != 0).any():
        raise InvalidArgumentError(
            t"{Parameter('coords')} must be integer x and y of shape (n, 2), "
            t"got {corners.dtype} of shape {corners.shape}."
        )
    is_outside = ((corners >= slide.size) | (corners <= np.negative(slide.size))).any(axis=1)
    if is_outside.any():
        x, y = corners[is_outside][0].tolist()
        raise InvalidArgumentError(
            t"the patch at ({x}, {y}) lies outside the slide's {slide.size.width} x {slide.size.height} px. "
            t"Check that {Parameter('coords')} belongs to this slide, and is in level-0 pixels."
        )
    return corners.astype(np.int32)

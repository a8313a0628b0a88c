"""A slide that is normalized as it is read, without a copy on disk."""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from wsinorm._utils.geometry import Region, ceil_div
from wsinorm.color.pixels import UInt8Array
from wsinorm.engine.auto_stains import get_fitted_stain_set
from wsinorm.engine.fit import compute_tissue_masks
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.errors import InvalidArgumentError, Parameter, prefix_errors
from wsinorm.io.openslide_adapter import OpenSlideAdapter
from wsinorm.io.readers.resample import compute_resampling_scale, resample_to_mpp
from wsinorm.io.readers.thumbnail import create_thumbnail
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.writers.layout import choose_chunk_size
from wsinorm.methods.profile import Profile
from wsinorm.sampling.regions import compute_tissue_grid

if TYPE_CHECKING:
    import dask.array

#: The maximum width and height in pixels of the thumbnail that a notebook shows.
MAX_THUMBNAIL_SIZE = 640


class Patch(NamedTuple):
    """A normalized patch. `x` and `y` are its top-left corner in level-0 pixels, whatever the resolution of `rgb`."""

    x: int
    y: int
    rgb: UInt8Array

    def __repr__(self) -> str:
        return f"Patch(x={self.x}, y={self.y}, rgb=<uint8 array of shape {self.rgb.shape}>)"


class NormalizedSlide(OpenSlideAdapter):
    """A slide with OpenSlide's interface, whose pixels are normalized as they are read. `wsinorm.open` returns one.

    It pickles as its path and its profiles, and reopens the file in each process that uses it.
    """

    def __init__(self, ref: SlideRef, normalizer: Normalizer) -> None:
        super().__init__(ref)
        self._normalizer = normalizer

    def __reduce__(self) -> tuple[type[NormalizedSlide], tuple[SlideRef, Normalizer]]:
        return NormalizedSlide, (self._ref, self._normalizer)

    def __repr__(self) -> str:
        if self._closed:
            return f"<NormalizedSlide {self._ref.path!r}, closed>"
        width, height = self._slide.size
        mpp = self._slide.mpp
        resolution = f" at {mpp[0]:g} um/px" if mpp else ""
        return f"<NormalizedSlide {self._ref.path!r}, {width} x {height} px{resolution}, by {self.reference.method}>"

    def _repr_png_(self) -> bytes | None:
        if self._closed:
            return None
        downsample = ceil_div(max(self._slide.size), MAX_THUMBNAIL_SIZE)
        thumbnail = self._normalizer(create_thumbnail(self._slide, downsample))
        buffer = io.BytesIO()
        Image.fromarray(thumbnail).save(buffer, "PNG")
        return buffer.getvalue()

    @property
    def profile(self) -> Profile:
        """The slide's own profile."""
        return self._normalizer.profile

    @property
    def reference(self) -> Profile:
        """The profile that the slide is normalized to."""
        return self._normalizer.reference

    @property
    def stain_set(self) -> str | None:
        """The stain set that the slide is treated as, such as "he", "hdab" or "other". None with the method "none"."""
        return get_fitted_stain_set(self.profile)

    def read_region(self, location: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        """Return a region as an RGBA image, with OpenSlide's arguments.

        Unlike OpenSlide's, the image is opaque. Unscanned pixels are white, so that they stay white in RGB.
        """
        pixels = self._read_pixels(location, level, size)
        rgba = np.empty((*pixels.rgb.shape[:2], 4), np.uint8)
        return Image.fromarray(self._normalizer(pixels, rgba))

    def read_array(
        self, location: tuple[int, int], level: int, size: tuple[int, int], mpp: float | None = None
    ) -> UInt8Array:
        """Return a region as uint8 of shape (height, width, 3), with the arguments of `read_region`.

        With `mpp`, the level is resampled to that pixel size in micrometers, and `size` is in resampled pixels.
        """
        if mpp is None:
            return self._normalizer(self._read_pixels(location, level, size))
        with prefix_errors(self._ref.path):
            scale = compute_resampling_scale(self._slide.info, mpp)
            return self._normalizer(self._read_pixels(location, level, size, scale))

    def to_dask(self, level: int = 0, chunk_size: int | None = None) -> dask.array.Array:
        """Return a level as a lazy uint8 Dask array of shape (height, width, 3)."""
        import dask.array
        from dask.base import tokenize

        width, height = self.level_dimensions[level]
        chunk_size = chunk_size or 2 * choose_chunk_size(self._slide.info.tile_side)
        chunks = dask.array.core.normalize_chunks((chunk_size, chunk_size, 3), (height, width, 3))
        profiles = (self.profile.to_json(), self.reference.to_json())
        name = f"normalize-{tokenize(repr(self._ref), profiles, level, chunk_size)}"
        reader = _ChunkReader(self._ref, self._normalizer, level % self.level_count)
        return dask.array.map_blocks(reader, chunks=chunks, meta=np.empty((0, 0, 0), np.uint8), name=name)

    def patches(
        self, size: int = 256, mpp: float | None = None, *, stride: int | None = None, min_tissue: float = 0.5
    ) -> Iterator[Patch]:
        """Iterate in row-major order over the square tissue patches that lie entirely within the slide.

        Parameters
        ----------
        size : int
            The width and height of a patch, in pixels at `mpp`.
        mpp : float, optional
            The pixel size in micrometers. By default it is that of level 0.
        stride : int, optional
            The distance between adjacent patches, in pixels at `mpp`. By default it is `size`.
        min_tissue : float
            The fraction of a patch that must be tissue.
        """
        if stride is None:
            stride = size
        for name, value in (("size", size), ("stride", stride)):
            if value < 1:
                raise InvalidArgumentError(t"{Parameter(name)} must be at least 1, got {value}.")
        with prefix_errors(self._ref.path):
            scale = compute_resampling_scale(self._slide.info, mpp)
            resampled_slide = resample_to_mpp(self._slide, mpp)
        masks = compute_tissue_masks(self._slide)
        corners = compute_tissue_grid(masks, resampled_slide.size, scale, size, stride, min_tissue)

        def read_patch(x: int, y: int) -> Patch:
            rgb = self._normalizer(resampled_slide.read(Region(x, y, size, size)))
            return Patch(round(x * scale[0]), round(y * scale[1]), rgb)

        return (read_patch(*corner.tolist()) for corner in corners)


class _ChunkReader:
    """The function that `map_blocks` calls to read and normalize one chunk of a level."""

    def __init__(self, ref: SlideRef, normalizer: Normalizer, level: int) -> None:
        self.ref = ref
        self.normalizer = normalizer
        self.level = level

    def __call__(self, block_info: Any = None) -> UInt8Array:
        (top, bottom), (left, right), _ = block_info[None]["array-location"]
        region = Region(left, top, right - left, bottom - top)
        return self.normalizer(self.ref.open().read(region, self.level))

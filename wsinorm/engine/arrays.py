"""Apply a normalizer or a separator to a NumPy or Dask array."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wsinorm.color.pixels import Pixels, check_channels, convert_to_pixels
from wsinorm.engine.fit import fit_slide
from wsinorm.engine.profile_resolver import resolve_profile
from wsinorm.engine.stain_remedies import advise_auto_stains
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.engine.transforms.separator import Separator
from wsinorm.errors import InvalidArgumentError, Parameter, UnsupportedInputError, prefix_errors
from wsinorm.io.readers.slide import ArraySlide
from wsinorm.io.readers.zarr import create_dask_slide, is_dask_array
from wsinorm.methods.profile import Profile

if TYPE_CHECKING:
    from dask.array import Array
    from dask.delayed import Delayed

#: The value of `source` that fits each image of a batch separately.
FIT_EACH_IMAGE = "each"

type ArrayTransform = Normalizer | Separator


def transform_array(create_transform: Callable[[Any], ArrayTransform], rgb: Any, source: Any) -> tuple[Any, list[str]]:
    """Transform an image or a batch.

    Parameters
    ----------
    create_transform : callable
        Returns the transform for one source, or for None.
    rgb : array-like of shape (..., height, width, 3 or 4)
        A NumPy or Dask array, a Pillow image, or anything else that `convert_to_pixels` accepts.
    source : Profile, path, array, list of these, "each" or None
        One source for all images, or one per image.

    Returns
    -------
    result : array of shape (..., height, width, channels)
        It is lazy if `rgb` is a Dask array.
    flags : list of str
        The QC flags. A lazy result has them only if its profile is already known.
    """
    if isinstance(rgb, str | os.PathLike):
        function_name = f"{create_transform(None).name}_slide"
        raise InvalidArgumentError(f"{rgb}: expected an array, got a path. For a file, call {function_name}.")
    shape = np.shape(rgb) if isinstance(rgb, list | tuple) else getattr(rgb, "shape", ())
    sources = get_per_image_sources(source, shape)
    if sources is None:
        return _transform_with_one_source(create_transform(source), rgb, shape)
    transform = create_transform(sources[0] if sources else None)
    if len(shape) <= 3:
        return _transform_with_one_source(transform, rgb, shape)

    check_channels(shape)
    profiles = [None if entry is None else resolve_profile(entry, transform.fit_request) for entry in sources]
    if not is_dask_array(rgb):
        return _transform_each_image(transform, rgb, profiles)
    if len(shape) != 4 or rgb.dtype != np.uint8:
        raise UnsupportedInputError(
            "with a source for each image, a Dask array must be uint8 of shape (n, height, width, 3), "
            f"got {rgb.dtype} of shape {tuple(shape)}."
        )
    whole_images = rgb.rechunk({1: -1, 2: -1})
    return _map_chunks(_transform_batch_chunk, whole_images, transform, profiles), []


def get_per_image_sources(source: object, shape: tuple[int, ...]) -> list[Any] | None:
    """Return the source of each image of a batch, or None if all images share `source`.

    The last three axes of `shape` are those of one image. An entry of None means that the image is fitted separately.
    """
    image_count = math.prod(shape[:-3])
    if isinstance(source, str) and source == FIT_EACH_IMAGE:
        return [None] * image_count
    if not isinstance(source, list | tuple):
        return None
    if len(source) != image_count:
        raise InvalidArgumentError(
            t"there are {len(source):,} sources for {image_count:,} images. Pass one {Parameter('source')} per image, "
            t"or pool them into one with wsinorm.fit(sources)."
        )
    return list(source)


def _transform_with_one_source(transform: ArrayTransform, rgb: Any, shape: tuple[int, ...]) -> tuple[Any, list[str]]:
    """Transform all of `rgb` with the transform's source. A single image is fitted if there is none."""
    if transform.source is None and math.prod(shape[:-3]) > 1:
        check_channels(shape)
        raise InvalidArgumentError(
            t"a batch of shape {tuple(shape)} may come from one slide or from many. Pass its slide's profile as "
            t"{Parameter('source')}, a list with a source for each image, or {Parameter('source', FIT_EACH_IMAGE)} "
            t"to fit each image separately."
        )
    if is_dask_array(rgb):
        return _transform_dask_array(transform, rgb)
    if transform.needs_fit:
        # resolve_profile would read a nested list as a list of images.
        image = np.asarray(rgb) if isinstance(rgb, list) else rgb
        transform = transform.with_single_use_source(resolve_profile(image, transform.fit_request))
    return _apply_transform(transform, rgb), transform.compute_diagnostics()["flags"]


def _transform_each_image(
    transform: ArrayTransform, rgb: ArrayLike, profiles: Sequence[Profile | None], first_image_number: int = 0
) -> tuple[NDArray[Any], list[str]]:
    """Transform a batch (..., height, width, 3 or 4) with one profile per image. An image with None is fitted.

    Error messages count the images from `first_image_number`.
    """
    colors, alpha = convert_to_pixels(rgb)
    pixel_format = transform.pixel_format
    out = np.empty((*colors.shape[:-1], len(pixel_format.channels)), pixel_format.dtype)
    flags = []
    indexed_profiles = zip(np.ndindex(colors.shape[:-3]), profiles, strict=True)
    for image_number, (index, profile) in enumerate(indexed_profiles, first_image_number):
        image = Pixels(colors[index], None if alpha is None else alpha[index])
        with prefix_errors(f"image {image_number} of the batch"), advise_auto_stains(transform):
            if profile is None:
                image_transform = transform.with_single_use_source(fit_slide(ArraySlide(image), transform.fit_request))
            else:
                image_transform = transform.with_source(profile)
        out[index] = image_transform(image)
        flags += image_transform.compute_diagnostics()["flags"]
    return out, list(dict.fromkeys(flags))


def _apply_transform(transform: ArrayTransform, rgb: ArrayLike) -> NDArray[Any]:
    """Map (..., height, width, 3 or 4) to (..., height, width, channels) with a transform that has a source."""
    pixels = convert_to_pixels(rgb)
    out = transform(pixels.flatten_leading_axes())
    return out.reshape(*pixels.rgb.shape[:-1], out.shape[-1])


def _transform_dask_array(transform: ArrayTransform, rgb: Array) -> tuple[Array, list[str]]:
    """Return the lazy result for uint8 `rgb`, with one profile for all chunks, and the flags if they are known."""
    import dask

    check_channels(rgb.shape)
    if rgb.dtype != np.uint8:
        raise UnsupportedInputError(
            f"a Dask array must be uint8, got {rgb.dtype}, whose value range cannot be inferred from one chunk."
        )
    profile = transform.source
    # Only the client can access chunks that are persisted on a cluster, and fitting them now recomputes nothing.
    if profile is None and (rgb.ndim != 3 or _is_persisted_on_cluster(rgb)):
        profile = resolve_profile(rgb, transform.fit_request)
    if profile is not None:
        flags = transform.with_source(profile).compute_diagnostics()["flags"]
        return _map_chunks(_transform_chunk, rgb, transform, profile), flags

    slide = create_dask_slide(rgb, "synchronous")
    delayed_profile = dask.delayed(fit_slide)(slide, dask.delayed(transform.fit_request, traverse=False))
    return _map_chunks(_transform_chunk, rgb, transform, delayed_profile), []


def _is_persisted_on_cluster(array: Array) -> bool:
    if "distributed" not in sys.modules:  # No future can exist, and the import is slow.
        return False
    from distributed import futures_of

    return bool(futures_of(array))


def _map_chunks(
    chunk_function: Callable[..., NDArray[Any]],
    rgb: Array,
    transform: ArrayTransform,
    source: Profile | Delayed | Sequence[Profile | None],
) -> Array:
    """Return the lazy array of ``chunk_function(chunk, transform, source)``, with all channels in each chunk."""
    import dask

    pixel_format = transform.pixel_format
    rgb = rgb.rechunk({rgb.ndim - 1: -1})
    return rgb.map_blocks(
        chunk_function,
        dask.delayed(transform, traverse=False),
        dask.delayed(source, traverse=False),
        chunks=(*rgb.chunks[:-1], (len(pixel_format.channels),)),
        dtype=pixel_format.dtype,
        meta=np.empty((0,) * rgb.ndim, pixel_format.dtype),
        token=transform.name,
    )


def _transform_chunk(chunk: NDArray[Any], transform: ArrayTransform, source: Profile) -> NDArray[Any]:
    return _apply_transform(transform.with_source(source), chunk)


def _transform_batch_chunk(
    chunk: NDArray[Any], transform: ArrayTransform, profiles: Sequence[Profile | None], block_info: Any = None
) -> NDArray[Any]:
    """Transform a chunk of whole images. `profiles` covers the entire batch, and Dask passes `block_info`."""
    start, stop = block_info[0]["array-location"][0]
    result, _ = _transform_each_image(transform, chunk, profiles[start:stop], start)
    return result

"""Everything that is computed for a slide before its first block: layout, fit, previews and JPEG settings."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region, ceil_div
from wsinorm.engine import previews
from wsinorm.engine.auto_stains import get_fitted_stain_set
from wsinorm.engine.fit import compute_thumbnail_and_masks, fit_slide
from wsinorm.engine.job import SlideJob
from wsinorm.engine.output_metadata import create_output_metadata, parse_source_profile
from wsinorm.engine.profile_cache import find_cached_profile
from wsinorm.engine.progress import SlideProgress
from wsinorm.engine.transforms.clear_background import BackgroundMask, ClearBackground
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.executors.base import Executor
from wsinorm.io.readers.resample import compute_resampling_scale, resample_to_mpp, scale_slide_info
from wsinorm.io.readers.slide import Slide, SlideInfo
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.writers.image import check_image_size
from wsinorm.io.writers.layout import RGB, Layout, Level, choose_chunk_size, compute_pyramid_levels, compute_svs_levels
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.sink import Encoding
from wsinorm.methods.profile import Profile
from wsinorm.sampling.regions import select_probe_regions
from wsinorm.sampling.tissue_mask import TissueMasks, is_stained

#: The metadata of an image up to this area has no previews or histograms, which would be as large as its pixels.
MAX_PATCH_PIXELS = 256 * 256
#: JPEG settings are tested on this many tissue regions. Their size in pixels aligns them with JPEG's block grid.
JPEG_PROBE_COUNT = 48
JPEG_PROBE_SIZE = 64


class OutputRenderer(NamedTuple):
    """Renders any region of the output's level 0. It is pickled with every task."""

    slide: Slide | SlideRef
    #: The pixel size in micrometers that the slide is resampled to, if any.
    mpp: float | None
    transform: Transform

    def open_source(self) -> Slide:
        """Return the input slide at the output's resolution."""
        return resample_to_mpp(self.slide.open(), self.mpp)

    def prefetch(self, regions: Iterable[Region]) -> AbstractContextManager[None]:
        """Announce the `regions` that are about to be rendered, so that a remote reader can batch its requests."""
        return self.open_source().prefetch(region.pad(self.transform.halo) for region in regions)

    def render(self, region: Region, out: NDArray[Any]) -> dict[str, int]:
        """Fill `out`, of shape (height, width, channels), and return the transform's counts for `region`.

        `out` may have a padding channel after those of the transform's pixel format.
        """
        pixel_format = self.transform.pixel_format
        pixels = self.open_source().read(region.pad(self.transform.halo))
        if pixels.alpha is not None and not pixels.alpha.any():
            out[...] = pixel_format.fill
            return {}
        counts = self.transform.apply(pixels, region, out[..., : len(pixel_format.channels)])
        return counts or {}


class PreparedOutput(NamedTuple):
    """All that is needed to write an output's blocks."""

    renderer: OutputRenderer
    metadata: OutputMetadata
    #: None for a patch that is neither fitted nor cleared.
    masks: TissueMasks | None


class _ThumbnailAnalysis(NamedTuple):
    info: SlideInfo
    masks: TissueMasks | None = None
    #: The thumbnail as a base64 JPEG.
    preview: str | None = None
    background_mask: BackgroundMask | None = None


def prepare_output(
    job: SlideJob, executor: Executor, progress: SlideProgress, previous_metadata: OutputMetadata | None = None
) -> PreparedOutput:
    """Fit the slide of `job`, and create its renderer and its output metadata.

    `previous_metadata` belongs to a partial output of the same job, whose profile and encoding are then reused.
    """
    # One worker processes a plain image from start to end, so it need not evict a slide from the reader cache.
    slide = job.slide if job.is_pyramid else job.slide.open_uncached()
    transform = job.transform
    stored_source = _find_stored_source(job, progress, previous_metadata)
    if stored_source:
        transform = transform.with_source(stored_source)

    is_patch = _is_patch(job, slide)
    preview_sizes = previews.PYRAMID_SIZES if job.is_pyramid else previews.IMAGE_SIZES
    clear_background = job.options.clear_glass
    progress.enter_stage("overview")
    if is_patch and not clear_background and not transform.needs_fit:
        analysis = _ThumbnailAnalysis(slide.open().info)
    else:
        thumbnail_sizes = None if is_patch else preview_sizes
        analysis = executor.run_task("overview", _analyze_thumbnail, slide, thumbnail_sizes, clear_background)
    masks = analysis.masks
    mpp = resolve_output_mpp(job, analysis.info)
    layout = compute_layout(job, analysis.info)

    if transform.needs_fit:
        progress.enter_stage("survey")
        transform = transform.with_source(fit_slide(slide, transform.fit_request, executor, masks))
    if job.transform.needs_fit:
        transform = transform.with_slide_measurements(slide, masks, executor)

    signature = job.with_stain_set(get_fitted_stain_set(transform.source)).signature
    if previous_metadata:
        metadata = replace(previous_metadata, job=signature | {"input": {}}, complete=False)
    else:
        layout = replace(layout, samples=transform.pixel_format)  # A stain's channel has the fitted color.
        encoding = job.options.get_encoding(job.format)
        metadata = create_output_metadata(
            signature,
            encoding,
            layout,
            transform.source,
            transform.reference,
            transform.compute_diagnostics(),
            include_histograms=not is_patch,
        )

    if analysis.background_mask:
        scale = compute_resampling_scale(analysis.info, mpp)
        transform = ClearBackground.wrap_transform(transform, analysis.background_mask, scale)
    renderer = OutputRenderer(slide, mpp, transform)
    if not is_patch:
        crops = executor.run_task("probe", _encode_source_crops, renderer, masks, preview_sizes)
        metadata.previews = {"overview": analysis.preview, "crops": crops}
    if job.has_auto_quality and masks and not previous_metadata:
        metadata.encoding = executor.run_task("probe", _select_encoding, renderer, masks, metadata.encoding)
    return PreparedOutput(renderer, metadata, masks)


def resolve_output_mpp(job: SlideJob, info: SlideInfo) -> float | None:
    """Return the pixel size in micrometers to resample the slide to, or None to keep its own."""
    requested_mpp = job.options.mpp
    model_mpp = job.transform.mpp
    requires_mpp = job.transform.requires_mpp
    if requested_mpp and model_mpp and requested_mpp != model_mpp:
        raise InvalidArgumentError(
            t"the model works at {model_mpp:g} um/px, not at {requested_mpp:g}. Omit {Parameter('mpp')}."
        )
    mpp = requested_mpp or model_mpp
    if requires_mpp and info.mpp and not mpp:
        raise InvalidArgumentError(
            t"its pixel size is known, but not the one the model was trained at. Give that as {Parameter('mpp')}."
        )
    if model_mpp and not requires_mpp and not info.mpp:
        return requested_mpp
    compute_resampling_scale(info, mpp)  # Raises if the slide cannot be resampled to `mpp`.
    return mpp


def compute_layout(job: SlideJob, info: SlideInfo) -> Layout:
    """Return the levels, chunk size and pixel format of the output. Raise if `job.format` cannot store them."""
    scale = compute_resampling_scale(info, resolve_output_mpp(job, info))
    if scale != (1, 1):
        info = scale_slide_info(info, scale)
    chunk_size = job.options.chunk_size or choose_chunk_size(info.tile_side)
    pixel_format = job.transform.pixel_format

    is_gray_or_rgb = pixel_format.dtype == "uint8" and len(pixel_format.channels) in (1, 3)
    if job.format != "zarr" and not is_gray_or_rgb:
        raise InvalidArgumentError(f"{job.format} cannot hold {pixel_format.dtype} channels. Write .zarr.")
    if job.format == "svs":
        if pixel_format != RGB:
            raise InvalidArgumentError("an SVS file holds only RGB images. Write .zarr or .tiff.")
        levels = compute_svs_levels(info.levels, chunk_size)
    elif job.is_pyramid:
        levels = compute_pyramid_levels(info.size, chunk_size)
    else:
        check_image_size(info.size, job.format)
        levels = (Level(0, info.size),)
        chunk_size = min(chunk_size, 16 * ceil_div(max(info.size), 16))
    return Layout(levels, chunk_size, pixel_format, info.bounds, info.mpp, info.objective_power)


def _find_stored_source(
    job: SlideJob, progress: SlideProgress, previous_metadata: OutputMetadata | None
) -> Profile | None:
    """Return the slide's profile from its partial output, or else from the inspection in `Options.profiles`."""
    if previous_metadata and previous_metadata.source:
        return parse_source_profile(previous_metadata)
    cache_directory = job.options.profiles
    if not cache_directory or not job.transform.needs_fit:
        return None
    profile = find_cached_profile(cache_directory, job.slide, job.transform.fit_request, strict=not job.row_overrides)
    if profile is None:
        progress.log_message(f"{cache_directory} has no current fit of this slide, so it is fitted again")
    return profile


def _is_patch(job: SlideJob, slide: Slide | SlideRef) -> bool:
    if not isinstance(slide, Slide):
        return False
    output_size = resample_to_mpp(slide, resolve_output_mpp(job, slide.info)).size
    return output_size.area <= MAX_PATCH_PIXELS


def _analyze_thumbnail(
    slide: Slide | SlideRef, preview_sizes: previews.PreviewSizes | None, clear_background: bool
) -> _ThumbnailAnalysis:
    reader = slide.open()
    thumbnail, masks = compute_thumbnail_and_masks(reader)
    preview = previews.encode_thumbnail(thumbnail, preview_sizes) if preview_sizes else None
    background_mask = BackgroundMask.from_thumbnail(thumbnail, masks) if clear_background else None
    return _ThumbnailAnalysis(reader.info, masks, preview, background_mask)


def _encode_source_crops(
    renderer: OutputRenderer, masks: TissueMasks, sizes: previews.PreviewSizes
) -> list[previews.EncodedCrop]:
    return previews.encode_crops(renderer.open_source(), masks, sizes)


def _select_encoding(renderer: OutputRenderer, masks: TissueMasks, default_encoding: Encoding) -> Encoding:
    """Return JPEG settings that preserve the colors of a sample of the output's tissue."""
    from wsinorm.io.writers.tile_codecs import select_jpeg_encoding

    output_size = renderer.open_source().size
    regions = select_probe_regions(masks, masks.tissue, output_size, JPEG_PROBE_SIZE, JPEG_PROBE_COUNT)
    probes = np.empty((len(regions), JPEG_PROBE_SIZE, JPEG_PROBE_SIZE, 4), np.uint8)
    with renderer.prefetch(regions):
        for region, probe in zip(regions, probes, strict=True):
            renderer.render(region, probe)
    reference = renderer.transform.reference
    white_point = reference.white if reference and not renderer.transform.is_identity else masks.background
    return select_jpeg_encoding(default_encoding, probes, is_stained(probes, white_point))

"""Rejecting options that would have no effect on a run, so that none is silently ignored."""

from collections.abc import Sequence

from wsinorm.engine.job import SlideJob
from wsinorm.engine.options import DEFAULT_JPEG_QUALITY, Options
from wsinorm.engine.profile_cache import check_inspection_directory
from wsinorm.engine.profile_resolver import check_icc_setting
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import Parameter, UsageError
from wsinorm.io.writers.layout import RGB


def check_options_apply(transform: Transform, jobs: Sequence[SlideJob], options: Options) -> None:
    """Raise UsageError if one of `options` has no effect on `jobs`."""
    if options.profiles:
        check_inspection_directory(options.profiles)
    # A control arm repeats another run's options, so the method "none" accepts those that concern only the fit.
    accepts_fit_options = transform.needs_fit or transform.is_identity
    if options.profiles and (options.pooled or not accepts_fit_options):
        raise UsageError(t"{Parameter('profiles')} gives each slide its own fit, which this run does not use. Omit it.")
    if options.pooled and not accepts_fit_options:
        raise UsageError("a pooled fit has no effect on a run with a source or a model, which fits no input. Omit it.")

    output_formats = sorted({job.format for job in jobs})
    listed_formats = " and ".join(output_formats)
    # A TIFF pyramid with one channel is always lossless.
    supports_jpeg = any(name in DEFAULT_JPEG_QUALITY for name in output_formats)
    has_jpeg = "jpg" in output_formats or (supports_jpeg and transform.pixel_format == RGB)
    if options.quality and not has_jpeg:
        raise UsageError(
            t"{Parameter('quality')} applies only to JPEG, and this run writes lossless {listed_formats}. Omit it."
        )
    if options.ngff != Options.ngff and "zarr" not in output_formats:
        raise UsageError(t"{Parameter('ngff')} applies only to Zarr, and this run writes {listed_formats}. Omit it.")

    row_transforms = {job.row_overrides: job.transform for job in jobs}
    for row_transform in row_transforms.values():
        check_icc_setting(row_transform.source, options.icc)

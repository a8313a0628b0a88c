"""The `pooled` option: all inputs of one stain set share one fit."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from wsinorm._utils.geometry import ceil_div
from wsinorm.engine.auto_stains import FitRequest, get_stain_set_name
from wsinorm.engine.fit import (
    MAX_MOSAIC_CELLS,
    MOSAIC_CELL_SIZE,
    MOSAIC_PIXELS,
    create_mosaic,
    fit_slide_locally,
    sample_mosaic_cells,
)
from wsinorm.engine.job import SlideJob
from wsinorm.engine.output_metadata import parse_source_profile
from wsinorm.engine.output_state import find_settings_difference, is_resumable
from wsinorm.engine.profile_resolver import resolve_profile
from wsinorm.errors import ProfileMismatchError, WsinormError
from wsinorm.executors.base import INLINE_EXECUTOR
from wsinorm.io.file_types import is_plain_image
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.writers import formats
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.staging_directory import load_staged_metadata
from wsinorm.methods import pool_profiles
from wsinorm.methods.profile import Profile
from wsinorm.sampling.regions import sample_with_fixed_seed

#: A plain image up to this area may show too little of its slide to be recognized alone.
MAX_PATCH_AREA = 512 * 512

#: The path of an input, and its scene.
type Scan = tuple[str, int | None]


def apply_pooled_fits(jobs: Sequence[SlideJob]) -> list[SlideJob]:
    """Give one fit to all inputs of each stain set, except those whose manifest row specifies a source.

    Each slide's stain is checked or recognized first. That of patches is checked in their mosaic, as one slide's.
    """
    # The key None holds the patches whose stain set is not known yet.
    jobs_by_stain_set: dict[str | None, list[SlideJob]] = defaultdict(list)
    own_profiles: dict[Scan, Profile] = {}
    for job in jobs:
        if job.transform.needs_fit:
            with suppress(WsinormError, OSError):  # An unreadable or refused input fails in its own job.
                jobs_by_stain_set[_find_stain_set(job, own_profiles)].append(job)

    transforms = {}
    for stain_set, group in jobs_by_stain_set.items():
        profile = _find_stored_pooled_profile(group, stain_set) or _fit_job_group(group, stain_set, own_profiles)
        for job in group:
            transforms[job] = job.transform.with_source(profile)
    return [replace(job, transform=transforms.get(job, job.transform)) for job in jobs]


def _find_stain_set(job: SlideJob, own_profiles: dict[Scan, Profile]) -> str | None:
    """Return the stain set of the input of `job`, or None for a patch. Add any fit that it takes to `own_profiles`."""
    transform = job.transform
    assert transform.fit_settings is not None
    is_image = is_plain_image(job.input)
    if transform.recognizes_stains:
        if is_image and job.slide.open_uncached().size.area <= MAX_PATCH_AREA:
            return None
    elif is_image or not transform.rejects_other_stains:
        return get_stain_set_name(transform.fit_settings)

    # The slide's stain must be checked, unless an earlier run of this job has done that.
    metadata = _load_current_metadata(job)
    profile = parse_source_profile(metadata) if metadata else None
    if metadata and profile:
        with suppress(ProfileMismatchError):
            pooled_job = replace(job, transform=transform.with_source(profile))
            if is_resumable(metadata, pooled_job, INLINE_EXECUTOR):
                return get_stain_set_name(profile.fitted_with)
    profile = resolve_profile(job.input, transform.fit_request, job.options.icc, job.scene)
    own_profiles[job.input, job.scene] = profile
    return get_stain_set_name(profile.fitted_with)


def _load_current_metadata(job: SlideJob) -> OutputMetadata | None:
    """Return the metadata of the finished or unfinished output of `job`, if this minor version has written it."""
    with suppress(WsinormError, OSError):
        metadata = formats.load_output_metadata(job.output) or load_staged_metadata(job.output)
        if metadata and metadata.is_current:
            return metadata
    return None


def _find_stored_pooled_profile(jobs: Sequence[SlideJob], stain_set: str | None) -> Profile | None:
    """Return the fit of an earlier run, which a cohort keeps even if slides have been added or replaced since."""
    if jobs[0].options.overwrite:
        return None
    for job in jobs:
        with suppress(WsinormError):
            metadata = _load_current_metadata(job)
            profile = parse_source_profile(metadata) if metadata else None
            if not metadata or not profile or stain_set not in (None, get_stain_set_name(profile.fitted_with)):
                continue
            pooled_job = replace(job, transform=job.transform.with_source(profile))
            if not find_settings_difference(metadata, pooled_job):
                return profile
    return None


def _fit_job_group(jobs: Sequence[SlideJob], stain_set: str | None, own_profiles: Mapping[Scan, Profile]) -> Profile:
    # Prefer the run's own settings, since a row may have turned the stain check off.
    transform = min(jobs, key=lambda job: len(job.row_overrides)).transform
    request = transform.fit_request if stain_set is None else transform.with_stain_set(stain_set).fit_settings
    assert request is not None
    scans = sorted({(job.input, job.scene) for job in jobs}, key=lambda scan: (scan[0], scan[1] or 0))
    reusable_profiles = {scan: profile for scan, profile in own_profiles.items() if profile.fitted_with == request}
    return _fit_scans(scans, request, jobs[0].options.icc, reusable_profiles)


def _fit_scans(scans: Sequence[Scan], request: FitRequest, icc: bool, own_profiles: Mapping[Scan, Profile]) -> Profile:
    """Return one profile for the parts of one slide or one batch.

    Plain images are fitted as a mosaic, and slides singly. An unreadable part is skipped here, and fails in its job.
    """
    sampled_scans = sample_with_fixed_seed(scans, MAX_MOSAIC_CELLS)
    if all(is_plain_image(path) for path, _ in sampled_scans):
        cells_per_image = ceil_div(MOSAIC_PIXELS // MOSAIC_CELL_SIZE**2, len(sampled_scans))
        cells = []
        for path, scene in sampled_scans:
            with suppress(WsinormError):
                cells += sample_mosaic_cells(open_slide(path, icc=icc, scene=scene), cells_per_image)
        if cells:
            return fit_slide_locally(create_mosaic(cells), request)
    else:
        profiles = []
        for path, scene in sampled_scans:
            with suppress(WsinormError):
                profiles.append(own_profiles.get((path, scene)) or resolve_profile(path, request, icc, scene))
        if profiles:
            return pool_profiles(profiles)
    # Every part has failed, so raise the error of the first.
    path, scene = sampled_scans[0]
    return resolve_profile(path, request, icc, scene)

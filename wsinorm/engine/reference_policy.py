"""One reference for each stain set of an output directory: checked before a run writes, and then stored."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from wsinorm.engine.auto_stains import AUTO_STAIN_SETS, AutoReferences, get_stain_set_name
from wsinorm.engine.cohort_directory import CohortDirectory, DirectoryReference
from wsinorm.engine.job import SlideJob
from wsinorm.engine.output_metadata import parse_stain_set
from wsinorm.engine.planning import RowTransformFactory
from wsinorm.engine.summary import Summary
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import Message, Parameter, ReferenceMismatchError, WsinormError
from wsinorm.io import storage
from wsinorm.io.writers import formats
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.io.writers.overwrite_policy import InputPaths
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import FitSettings


class ReferenceUpdate(NamedTuple):
    """A reference that a run is to store in its output directory."""

    reference: DirectoryReference
    #: What it replaces. Empty for a stain set that is new to the directory.
    superseded: list[DirectoryReference]


def apply_directory_references(
    jobs: Sequence[SlideJob],
    run_transform: Transform,
    directory: CohortDirectory,
    create_row_transform: RowTransformFactory | None,
) -> list[SlideJob]:
    """Give each stain set whose reference the run does not state the directory's, instead of the built-in one."""
    if not isinstance(run_transform, Normalizer) or run_transform.is_identity or create_row_transform is None:
        return list(jobs)
    run_references = run_transform.auto_references or AutoReferences(get_stain_set_name(run_transform.fit_settings))

    def load_unstated_reference(stain_set: str, settings: FitSettings) -> Profile | None:
        stored = None if run_references.is_stated(stain_set) else directory.load_reference(stain_set)
        if stored is None or stored.profile is None:
            return None
        is_usable = (stored.profile.method, stored.profile.settings.compatible) == (
            settings.method,
            settings.compatible,
        )
        return stored.profile if is_usable else None

    def apply_references(job: SlideJob) -> Transform:
        normalizer = job.transform
        assert isinstance(normalizer, Normalizer)
        settings = normalizer.fit_settings
        if normalizer.auto_references is None:
            stain_set = get_stain_set_name(settings)
            if job.has_own_reference or not load_unstated_reference(stain_set, settings):
                return normalizer
            return create_row_transform(
                {**dict(job.row_overrides), "reference": directory.get_reference_path(stain_set)}
            )
        for stain_set in filter(normalizer.auto_references.has_default_reference, AUTO_STAIN_SETS):
            stored_profile = load_unstated_reference(stain_set, settings)
            if stored_profile:
                normalizer = normalizer.with_auto_reference(stored_profile)
        return normalizer

    jobs_by_overrides = {job.row_overrides: job for job in jobs}
    transforms = {overrides: apply_references(job) for overrides, job in jobs_by_overrides.items()}
    return [replace(job, transform=transforms[job.row_overrides]) for job in jobs]


def check_references(
    jobs: Sequence[SlideJob], directory: CohortDirectory, summary: Summary, input_paths: InputPaths
) -> list[ReferenceUpdate]:
    """Return the references to store. Raise ReferenceMismatchError if one differs and `overwrite` is off."""
    transforms = {job.row_overrides: job.transform for job in jobs if not job.has_own_reference}
    requested = {reference.stain_set: reference for reference in map(_get_reference, transforms.values()) if reference}
    # Whether a slide has any other stain set is not known yet. `store_recognized_reference` stores those references.
    deferred = {}
    for transform in transforms.values():
        if transform.recognizes_stains:
            for stain_set in _list_used_stain_sets(directory, summary):
                deferred[stain_set] = DirectoryReference(transform.with_stain_set(stain_set).reference)
    exempt_outputs = {job.output for job in jobs if job.has_own_reference}
    updates = []
    for stain_set, reference in (deferred | requested).items():
        path = directory.get_reference_path(stain_set)
        stored = directory.load_reference(stain_set)
        if stored and stored.digest == reference.digest:
            continue
        if stored:
            conflicts = {path: stored}
        else:
            conflicts = _find_conflicting_outputs(reference, directory, summary, exempt_outputs)
        if conflicts and not jobs[0].options.overwrite:
            conflict_path, conflict = next(iter(conflicts.items()))
            raise _create_mismatch_error(directory, reference, conflict_path, conflict)
        if conflicts or stain_set in requested:
            input_paths.check_not_input(path)
            updates.append(ReferenceUpdate(reference, list(conflicts.values())))
    return updates


def store_references(updates: Sequence[ReferenceUpdate], directory: CohortDirectory, summary: Summary) -> None:
    """Store `updates`. Raise ReferenceMismatchError if a concurrent run has stored another reference."""
    is_replacing = any(update.superseded for update in updates)
    if is_replacing:
        # In this order, a kill cannot leave an output `done` under a reference that it does not have.
        summary.invalidate_rows()
    for reference, superseded in updates:
        if superseded:
            directory.replace_reference(reference, superseded)
        else:
            _create_reference(reference, directory)
    if is_replacing:
        summary.refresh_rows()


def store_recognized_reference(job: SlideJob, metadata: OutputMetadata) -> None:
    """Store the reference of a recognized stain set, before the output of `job` is written with `metadata`.

    Raise ReferenceMismatchError if a concurrent run has stored another reference.
    """
    if job.directory is None or not metadata.is_recognized or job.has_own_reference:
        return
    reference = _get_reference(job.with_stain_set(parse_stain_set(metadata)).transform)
    assert reference is not None
    _create_reference(reference, job.directory)


def _create_reference(reference: DirectoryReference, directory: CohortDirectory) -> None:
    stored = directory.load_reference(reference.stain_set) or directory.create_reference(reference)
    if stored.digest != reference.digest:
        raise _create_mismatch_error(directory, reference, directory.get_reference_path(stored.stain_set), stored)


def _list_used_stain_sets(directory: CohortDirectory, summary: Summary) -> list[str]:
    """Return those of AUTO_STAIN_SETS for which the directory has a reference or an output."""
    output_stain_sets = {row.stain_set for row in summary.load_rows().values()}
    return [
        stain_set
        for stain_set in AUTO_STAIN_SETS
        if stain_set in output_stain_sets or storage.exists(directory.get_reference_path(stain_set))
    ]


def _get_reference(transform: Transform) -> DirectoryReference | None:
    return DirectoryReference.from_job(transform.name, transform.reference, transform.get_settings())


def _find_conflicting_outputs(
    reference: DirectoryReference, directory: CohortDirectory, summary: Summary, exempt_outputs: set[str]
) -> dict[str, DirectoryReference]:
    """Return an output for each other reference in a directory whose reference file was deleted.

    The record of which outputs chose their own reference may be lost too, so one matching output is enough to pass.
    """
    conflicts: dict[str, tuple[str, DirectoryReference]] = {}
    for path, existing in _iterate_output_references(directory, summary, exempt_outputs):
        if existing.digest == reference.digest:
            return {}
        if existing.stain_set == reference.stain_set:
            conflicts.setdefault(existing.digest, (path, existing))
    return dict(conflicts.values())


def _iterate_output_references(
    directory: CohortDirectory, summary: Summary, exempt_outputs: set[str]
) -> Iterator[tuple[str, DirectoryReference]]:
    for name in summary.load_rows():
        output = storage.join_path(directory.path, name)
        if output in exempt_outputs or directory.has_own_reference(output):
            continue
        with suppress(WsinormError, OSError):
            metadata = formats.load_output_metadata(output)
            reference = DirectoryReference.from_metadata(metadata) if metadata and metadata.is_current else None
            if reference:
                yield output, reference


def _create_mismatch_error(
    directory: CohortDirectory, requested: DirectoryReference, stored_path: str, stored: DirectoryReference
) -> ReferenceMismatchError:
    reference_path = directory.get_reference_path(stored.stain_set)
    origin = f"see {reference_path}"
    if stored_path != reference_path:
        origin = f"as in {stored_path}; there is no {reference_path}"
    message = (
        f"{directory.path}: this directory's outputs have {stored.format_description()} ({origin}), "
        f"but this run has {requested.format_description()}. "
    )
    alternatives = Message(
        t"write to another directory, or pass {Parameter('overwrite', True)} to change the directory's colors."
    )
    if stored.profile is None:
        return ReferenceMismatchError(t"{message}Give the same model, {alternatives}")
    if stored_path != reference_path:
        if not storage.exists(formats.get_metadata_path(stored_path)):
            return ReferenceMismatchError(t"{message}Give the same reference, {alternatives}")
        reference_path = formats.get_metadata_path(stored_path)
    return ReferenceMismatchError(
        t"{message}Give {reference_path} as {Parameter('reference')}, {alternatives}", reference_path
    )

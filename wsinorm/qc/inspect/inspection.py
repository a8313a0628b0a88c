"""Inspecting a cohort: fitting its slides, comparing their colors, and selecting a reference."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from string import ascii_uppercase

import numpy as np

from wsinorm.color.density import Float64Array
from wsinorm.engine import profile_cache
from wsinorm.engine.job import FitJob, collect_input_paths
from wsinorm.engine.options import Options
from wsinorm.engine.planning import create_fit_jobs
from wsinorm.engine.profile_cache import REFERENCE_FILE
from wsinorm.engine.stain_remedies import supports_auto_stains
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.engine.transforms.normalizer_factory import resolve_normalizer, resolve_row_normalizer
from wsinorm.engine.transforms.separator import Separator
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import (
    InvalidArgumentError,
    MissingColumnError,
    Parameter,
    ProfileMismatchError,
    TableError,
    WsinormError,
)
from wsinorm.io import storage
from wsinorm.io.discovery import SlideInput
from wsinorm.io.manifest import read_manifest_rows
from wsinorm.io.urls import Url
from wsinorm.io.writers.html_output import check_html_directory
from wsinorm.io.writers.overwrite_policy import check_overwrite
from wsinorm.methods import compute_diagnostics
from wsinorm.methods.profile import INFORMATIONAL_FLAGS, Profile
from wsinorm.methods.registry import DEFAULT_METHOD, IDENTITY_METHOD
from wsinorm.methods.settings import AUTO_STAINS, NO_FIT_OPTIONS, FitOptions, is_auto_stains
from wsinorm.qc.inspect import clustering
from wsinorm.qc.inspect.clustering import Association
from wsinorm.qc.inspect.results import InspectionResult, fit_cohort
from wsinorm.qc.issues import create_issue, find_issues
from wsinorm.qc.report.color_plots import find_outlier_indices

SLIDES_FILE = "slides.csv"
MAX_CANDIDATES = 3
#: A slide with one of these flags is never suggested as the reference.
NON_REFERENCE_FLAGS = frozenset({"little-tissue", "not-he"})
#: Penalties for a reference candidate, in CIE76 units. The first is for each issue, and for having no background.
MINOR_PENALTY = 3.0
#: This is added for each issue that is not merely informational.
MAJOR_PENALTY = 30.0

#: The manifest's label, site and patient values, by input and then by column name.
type ManifestValues = Mapping[SlideInput | None, Mapping[str, str]]


@dataclass
class Inspection:
    """The result of inspecting a cohort."""

    output_directory: str
    #: One for each slide, in input order, with its `name`, `status`, `stain_set`, `profile`, `issues`, `group`
    #: and `distance`.
    results: list[InspectionResult]
    #: The transform of the slides whose manifest rows override nothing.
    transform: Transform
    #: The results of the slides that have tissue and the reference's stains.
    compared_results: list[InspectionResult] = field(default_factory=list)
    #: For each of those, the CIELAB colors of its nuclei, its other tissue and its background, of shape (n, 3, 3).
    colors: Float64Array = field(default_factory=lambda: np.empty((0, 3, 3)))
    #: The slides that are most suitable as the reference, best first.
    candidates: list[InspectionResult] = field(default_factory=list)
    #: The reference that the user or an earlier inspection has selected. Without one, the best candidate is suggested.
    kept_reference: Profile | None = None
    #: How well color predicts the manifest's columns, under the keys "label" and "site".
    associations: dict[str, Association] = field(default_factory=dict)
    manifest_values: ManifestValues = field(default_factory=dict)
    #: Where the directory's earlier reference was saved, if this inspection has replaced it.
    previous_reference_path: str | None = None

    def __repr__(self) -> str:
        status_counts = dict(Counter(result.status for result in self.results))
        return f"Inspection({self.output_directory!r}, statuses={status_counts}, reference={self.reference!r})"

    @property
    def reference(self) -> Profile | None:
        """The kept or the suggested reference. None if no slide has enough tissue."""
        if self.kept_reference:
            return self.kept_reference
        return self.candidates[0].profile if self.candidates else None

    @cached_property
    def reference_slide(self) -> InspectionResult | None:
        """The inspected slide whose profile is the reference, if there is one."""
        if self.reference is None:
            return None
        digest = self.reference.digest
        for result in (*self.candidates, *self.compared_results):
            if result.profile and result.profile.digest == digest:
                return result
        return None

    @property
    def redacted_count(self) -> int:
        """The number of rows in slides.csv that lack a URL's query or password."""
        return sum(1 for result in self.results if list_redacted_columns(result.job))

    @property
    def recognized_counts(self) -> dict[str, int]:
        """The number of slides that stains="auto" has given each stain set, with the most frequent first."""
        recognized = [result for result in self.results if result.profile and result.job.transform.recognizes_stains]
        return dict(Counter(str(result.stain_set) for result in recognized).most_common())

    @property
    def other_stain_count(self) -> int:
        """The number of refused slides that stains="auto" would accept."""
        refused = [result for result in self.results if result.has_stain_mismatch and result.stain_set]
        return sum(1 for result in refused if supports_auto_stains(result.job.transform))

    @property
    def command(self) -> str:
        """The shell command that normalizes the cohort, with paths relative to the working directory."""
        directory = self.output_directory.removeprefix(f"{storage.normalize_path(os.curdir)}/")
        if directory.startswith("-"):
            directory = f"./{directory}"
        arguments = ["wsinorm", "normalize", "--manifest", f"{directory}/{SLIDES_FILE}", "--profiles", directory]
        if self.reference:
            arguments += ["--reference", f"{directory}/{REFERENCE_FILE}"]
        # The settings are the run's, since a kept reference may have been fitted with others.
        settings = self.transform.fit_settings
        assert settings is not None
        if self.transform.recognizes_stains:
            arguments += ["--stains", AUTO_STAINS]
        elif settings.stains == "he" or (isinstance(settings.stains, str) and not self.reference):
            arguments += ["--stains", str(settings.stains)]
        if settings.method != DEFAULT_METHOD and not self.reference:
            arguments += ["--method", settings.method]
        if settings.survey == "all":
            arguments += ["--survey", "all"]
        if self.results[0].job.options.icc:
            arguments.append("--icc")
        return shlex.join([*arguments, "--format", "svs", "-o", "normalized"])

    def get_manifest_values(self, result: InspectionResult) -> Mapping[str, str]:
        """Return a slide's label, site and patient by column name. A slide outside the manifest has none."""
        return self.manifest_values.get(result.job.item, {})


def run_inspection(
    inputs: Sequence[storage.PathOrUrl],
    output_directory: storage.PathOrUrl,
    options: Options,
    columns: Mapping[str, str],
    reference: object = None,
    fit_options: FitOptions = NO_FIT_OPTIONS,
) -> Inspection:
    """Fit and compare the slides, and store their profiles. `page.write_inspection` writes the other files.

    `columns` maps "label", "site" and "patient" to the manifest's column names. The directory's earlier reference is
    kept, unless `reference` is given or `options.overwrite` is set.
    """
    directory = storage.normalize_output_path(output_directory)
    manifest_values = _read_manifest_values(options.manifest, list(columns.values())) if options.manifest else {}
    _check_columns_exist(columns, manifest_values)
    transform, kept_reference = _select_transform(directory, reference, options, fit_options)
    if transform.is_identity:
        raise InvalidArgumentError(
            t"{Parameter('method', IDENTITY_METHOD)} fits no slide, so there is nothing to inspect. Use another method."
        )
    create_row_transform = None
    if isinstance(transform, Normalizer):
        create_row_transform = partial(
            resolve_row_normalizer, transform, icc=options.icc, control=None, fit_options=fit_options
        )
    jobs = create_fit_jobs(transform, inputs, directory, options, create_row_transform)
    _check_outputs_writable(directory, jobs)

    results = fit_cohort(jobs, directory)
    inspection = Inspection(
        directory, results, transform, kept_reference=kept_reference, manifest_values=manifest_values
    )
    _compare_colors(inspection)
    _add_normalization_issues(inspection)
    _add_outlier_issues(inspection)
    _measure_associations(inspection, columns)
    return inspection


def list_redacted_columns(job: FitJob) -> list[str]:
    """Return the columns of slides.csv in which a URL of `job` is stored without its secret."""
    paths = {"path": job.input} | {f"wsinorm_{option}": value for option, value in job.row_overrides}
    return [column for column, path in paths.items() if isinstance(path, Url) and path.has_secret]


def _read_manifest_values(manifest: storage.PathOrUrl, columns: Sequence[str]) -> ManifestValues:
    values_by_input: dict[SlideInput | None, dict[str, str]] = {}
    for item, row in read_manifest_rows(manifest, columns):
        first_values = values_by_input.setdefault(item, {column: row[column] for column in columns})
        for column in columns:
            if row[column] != first_values[column]:
                raise TableError(
                    f"{storage.normalize_path(manifest)}: line {row.line_number} repeats an earlier slide with "
                    f"another {column}. Delete one of the rows, or give them different names."
                )
    return values_by_input


def _check_columns_exist(columns: Mapping[str, str], manifest_values: ManifestValues) -> None:
    """Raise if a column that the user has renamed is absent or empty. The default columns are optional."""
    for role, column in columns.items():
        if column != role and not any(values[column] for values in manifest_values.values()):
            raise MissingColumnError(
                t"{Parameter(f'{role}_column')}: no {Parameter('manifest')} has a column {column!r}. Check its name."
            )


def _check_outputs_writable(directory: str, jobs: Sequence[FitJob]) -> None:
    input_paths = collect_input_paths(jobs)
    check_html_directory(directory, [SLIDES_FILE, REFERENCE_FILE], True, input_paths)
    for job in jobs:
        # A profile without a cache entry is the user's, and is never replaced.
        is_owned = storage.exists(profile_cache.get_entry_path(directory, job.name))
        ownership_check = (lambda path: None) if is_owned else None
        check_overwrite(job.output, True, input_paths, ownership_check)


def _select_transform(
    directory: str, reference: object, options: Options, fit_options: FitOptions
) -> tuple[Transform, Profile | None]:
    """Return the transform whose settings the slides are fitted with, and the reference to keep, if there is one."""
    if reference is not None:
        normalizer = resolve_normalizer(reference, None, options.icc, fit_options=fit_options)
        return normalizer, normalizer.reference

    stored_path = storage.join_path(directory, REFERENCE_FILE)
    if storage.exists(stored_path) and not options.overwrite:
        try:
            normalizer = resolve_normalizer(stored_path, None, options.icc, fit_options=fit_options)
        except WsinormError as error:
            raise ProfileMismatchError(
                t"{stored_path}: this inspection's reference cannot be kept: {error} "
                t"Pass {Parameter('overwrite', True)} for a new suggestion, or specify a {Parameter('reference')}."
            ) from error
        return normalizer, normalizer.reference

    # Only the fits matter here, so the built-in reference suffices. There is none for a bare number of stains.
    if not is_auto_stains(fit_options.stains) and isinstance(fit_options.apply_to().stains, int):
        return Separator.from_options(None, options.icc, fit_options=fit_options), None
    return resolve_normalizer(None, None, options.icc, fit_options=fit_options), None


def _compare_colors(inspection: Inspection) -> None:
    """Set the compared results, their colors and the candidates, and each slide's group and distance."""
    results_by_stains = defaultdict(list)
    for result in inspection.results:
        if result.profile and len(result.profile.palette):
            results_by_stains[result.profile.stain_names].append(result)
    if not results_by_stains:
        return

    compared_stains = _select_compared_stains(inspection, results_by_stains)
    compared = results_by_stains.pop(compared_stains, [])
    for stain_names, results in results_by_stains.items():
        for result in results:
            result.group = " + ".join(stain_names)
    if not compared:
        return

    profiles = [result.profile for result in compared if result.profile]
    colors = np.array([clustering.compute_slide_colors(profile) for profile in profiles])
    inspection.compared_results = compared
    inspection.colors = colors
    for result, cluster in zip(compared, clustering.cluster_slides(colors), strict=True):
        result.group = ascii_uppercase[cluster]

    ranking = clustering.rank_reference_candidates(colors, [_compute_penalty(profile) for profile in profiles])
    candidates = [compared[index] for index in ranking if NON_REFERENCE_FLAGS.isdisjoint(profiles[index].flags)]
    inspection.candidates = candidates[:MAX_CANDIDATES]

    reference = inspection.reference
    # A reference that was imported from another tool has no colors to measure a distance from.
    if reference and len(reference.palette) and reference.stain_names == compared_stains:
        reference_colors = clustering.compute_slide_colors(reference)
        distances = clustering.compute_color_distances(colors, reference_colors[None])[:, 0]
        for result, distance in zip(compared, distances, strict=True):
            result.distance = float(distance)


def _select_compared_stains(
    inspection: Inspection, results_by_stains: Mapping[tuple[str, ...], Sequence[InspectionResult]]
) -> tuple[str, ...]:
    """Return the names of the stains that the reference is for. Possibly no slide has them."""
    transform = inspection.transform
    assert transform.fit_settings is not None
    run_stains = transform.fit_settings.stain_names
    # The next command applies the reference's stains to each row without its own, even to a refused one.
    has_default_rows = any(
        result.job.transform.fit_settings == transform.fit_settings and not result.job.has_override("stains")
        for result in inspection.results
    )
    if has_default_rows or run_stains in results_by_stains:
        return run_stains
    return max(results_by_stains, key=lambda stain_names: len(results_by_stains[stain_names]))


def _compute_penalty(profile: Profile) -> float:
    """Return what counts against `profile` as a reference, in CIE76 units."""
    penalty = 0.0 if profile.diagnostics.get("glass_share") else MINOR_PENALTY
    for issue in find_issues({**profile.diagnostics, "flags": profile.flags}):
        penalty += MINOR_PENALTY
        if issue.label.replace(" ", "-") not in INFORMATIONAL_FLAGS:
            penalty += MAJOR_PENALTY
    return penalty


def _add_normalization_issues(inspection: Inspection) -> None:
    """Add the issues that the report will show once each slide is normalized to its reference."""
    for result in inspection.results:
        if result.profile is None:
            continue
        uses_job_reference = result.distance is None or result.job.has_override("reference")
        job_transform = result.job.transform.with_stain_set(str(result.stain_set))
        reference = job_transform.reference if uses_job_reference else inspection.reference
        result.issues += find_issues(compute_diagnostics(result.profile, reference or result.profile))


def _add_outlier_issues(inspection: Inspection) -> None:
    measured = [result for result in inspection.compared_results if result.distance is not None]
    if not measured:
        return
    group_sizes = Counter(result.group for result in inspection.compared_results)
    for index in find_outlier_indices(np.array([result.distance for result in measured])):
        result = measured[index]
        # All slides of one lab may be far from another lab's, which does not make any of them an outlier.
        if group_sizes[result.group] < clustering.MIN_CLASS_SIZE:
            message = f"hardly any other slide is like it (ΔE {result.distance:.0f} from the reference)"
            result.issues.append(create_issue("stands-out", message))


def _measure_associations(inspection: Inspection, columns: Mapping[str, str]) -> None:
    rows = [inspection.get_manifest_values(result) for result in inspection.compared_results]
    patients = [row.get(columns["patient"], "") for row in rows]
    for role in ("label", "site"):
        column = columns[role]
        values = [row.get(column, "") for row in rows]
        if any(values):
            inspection.associations[role] = clustering.measure_association(column, inspection.colors, values, patients)

"""Resolving a run's inputs, and pairing each with an output path."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from wsinorm.engine.earlier_outputs import find_previous_outputs, try_load_output_metadata
from wsinorm.engine.job import FitJob, RowOverrides, SlideJob
from wsinorm.engine.options import Options
from wsinorm.engine.profile_cache import get_profile_path
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import (
    InputNotFoundError,
    InvalidArgumentError,
    OutputError,
    Parameter,
    TableError,
    UsageError,
    prefix_errors,
)
from wsinorm.io import storage
from wsinorm.io.discovery import SlideInput, find_inputs
from wsinorm.io.file_types import is_plain_image
from wsinorm.io.manifest import read_manifest
from wsinorm.io.readers.registry import list_scene_sizes
from wsinorm.io.readers.scenes import resolve_scene_number
from wsinorm.io.writers import formats

#: Returns the transform for a manifest row, given that row's overrides.
type RowTransformFactory = Callable[[Mapping[str, str]], Transform]


class ResolvedInputs(NamedTuple):
    """The inputs of a run, from its paths and its manifest."""

    items: list[SlideInput]
    #: Outputs of earlier runs that were found in the input directories, and are not processed.
    ignored_outputs: list[str]


class JobList(NamedTuple):
    """The jobs of a run that writes slides."""

    jobs: list[SlideJob]
    #: None if the run has one explicit output path.
    output_directory: str | None
    ignored_outputs: list[str]


def resolve_inputs(
    paths: Sequence[storage.PathOrUrl], options: Options, output_path: str, is_output_explicit: bool = False
) -> ResolvedInputs:
    """Find the slides under `paths`, except within `output_path`, and append the rows of `options.manifest`."""
    explicit_paths = set(map(storage.normalize_path, paths))
    items = find_inputs(paths, excluded_path=output_path)
    ignored_outputs = dict.fromkeys(find_previous_outputs(items, explicit_paths))
    items = [item for item in items if item.path not in ignored_outputs]

    has_input_directory = any(item.path not in explicit_paths for item in items)
    if options.keep_folders and (is_output_explicit or not has_input_directory):
        raise UsageError(
            t"{Parameter('keep_folders', True)} applies only to directories that are written to a directory. Omit it."
        )
    if options.manifest:
        items += read_manifest(options.manifest)
    if not items:
        raise InputNotFoundError(t"there is no input. Specify a slide, a directory or a {Parameter('manifest')}.")
    return ResolvedInputs(items, list(ignored_outputs))


def create_jobs(
    transform: Transform,
    paths: Sequence[storage.PathOrUrl],
    output: storage.PathOrUrl,
    options: Options,
    create_row_transform: RowTransformFactory | None = None,
) -> JobList:
    """Create a job for each scene of each input. `output` is a directory, unless its suffix is a format's."""
    output_path = storage.normalize_output_path(output)
    explicit_format = formats.infer_format(storage.normalize_path(output))
    items, ignored_outputs = resolve_inputs(paths, options, output_path, explicit_format is not None)

    if explicit_format:
        _check_explicit_output(output_path, explicit_format, len(items), options)
        [item] = items
        with prefix_errors(item.path):
            scene = resolve_scene_number(list_scene_sizes(item.path), item.scene or options.scene)
        transforms = _create_row_transforms(items, transform, options, create_row_transform)
        job = SlideJob(
            transforms[item.row_overrides],
            options,
            item.path,
            output_path,
            explicit_format,
            os.path.basename(output_path),
            is_output_explicit=True,
            scene=scene,
            row_overrides=item.row_overrides,
            item=item,
        )
        jobs = [job]
    else:
        is_single_input = not options.manifest and [item.path for item in items] == [storage.normalize_path(paths[0])]
        _check_output_directory(output_path, may_be_file_name=is_single_input and not str(output).endswith("/"))
        transforms = _create_row_transforms(items, transform, options, create_row_transform)
        jobs = _create_directory_jobs(items, transforms, output_path, options)

    _check_unique_names((os.path.splitext(job.name)[0], job.input) for job in jobs)
    for job in jobs:
        _check_output_supported(job)
    return JobList(jobs, None if explicit_format else output_path, ignored_outputs)


def create_fit_jobs(
    transform: Transform,
    paths: Sequence[storage.PathOrUrl],
    output_directory: str,
    options: Options,
    create_row_transform: RowTransformFactory | None = None,
) -> list[FitJob]:
    """Create a job for each scene of each input, whose profile is to be stored under `output_directory`."""
    items = resolve_inputs(paths, options, output_directory).items
    _check_not_http(output_directory)
    transforms = _create_row_transforms(items, transform, options, create_row_transform)
    jobs = []
    for item in dict.fromkeys(items):
        for scene, name in _list_scene_names(item, options):
            job = FitJob(
                transforms[item.row_overrides],
                options,
                item.path,
                get_profile_path(output_directory, name),
                name,
                scene=scene,
                row_overrides=item.row_overrides,
                item=item,
            )
            jobs.append(job)
    _check_unique_names((job.name, job.input) for job in jobs)
    return jobs


def _create_row_transforms(
    items: Sequence[SlideInput],
    transform: Transform,
    options: Options,
    create_row_transform: RowTransformFactory | None,
) -> dict[RowOverrides, Transform]:
    """Return a transform for each distinct set of overrides. Inputs without any get the run's `transform`."""
    transforms: dict[RowOverrides, Transform] = {(): transform}
    for item in items:
        overrides = item.row_overrides
        if overrides in transforms:
            continue
        description = " and ".join(f"wsinorm_{option} {value}" for option, value in overrides)
        with prefix_errors(f"{options.manifest}: the rows with {description}"):
            if create_row_transform is None:
                raise TableError("this job cannot follow them. Empty those cells.")
            transforms[overrides] = create_row_transform(dict(overrides))
    return transforms


def _create_directory_jobs(
    items: Sequence[SlideInput], transforms: Mapping[RowOverrides, Transform], output_directory: str, options: Options
) -> list[SlideJob]:
    jobs = []
    for item in dict.fromkeys(items):
        transform = transforms[item.row_overrides]
        output_format, suffix = _select_format_and_suffix(item, transform, output_directory, options)
        for scene, stem in _list_scene_names(item, options):
            name = stem + suffix
            job = SlideJob(
                transform,
                options,
                item.path,
                f"{output_directory}/{name}",
                output_format,
                name,
                scene=scene,
                row_overrides=item.row_overrides,
                item=item,
            )
            jobs.append(job)
    # If outputs are written next to their inputs, a second run finds them as inputs too.
    output_paths = {job.output for job in jobs if job.output != job.input}
    return [job for job in jobs if not (job.input in output_paths and try_load_output_metadata(job.input))]


def _list_scene_names(item: SlideInput, options: Options) -> list[tuple[int | None, str]]:
    """Return the number and the output name, without a suffix, of each scene of `item` that the run processes."""
    name = item.name
    if options.keep_folders and item.relative_directory:
        name = f"{item.relative_directory}/{name}"
    if item.scene:
        return [(item.scene, name)]
    scene_count = len(list_scene_sizes(item.path))
    if scene_count <= 1 and options.scene in (None, 1):
        return [(item.scene, name)]
    scenes = [options.scene] if options.scene else range(1, scene_count + 1)
    return [(scene, f"{name}-scene-{scene}") for scene in scenes]


def _select_format_and_suffix(
    item: SlideInput, transform: Transform, output_directory: str, options: Options
) -> tuple[str, str]:
    """Default to Zarr for slides and for object stores, and to the input's own format for plain images."""
    if options.format:
        return options.format, f".{options.format}"
    if storage.is_url(output_directory) or not is_plain_image(item.path):
        return "zarr", ".zarr"
    if transform.image_format:
        return transform.image_format, f".{transform.image_format}"
    input_format = formats.infer_format(item.path)
    if not input_format:
        return "png", ".png"
    input_suffix = os.path.splitext(item.path)[1]
    if input_format in formats.TIFF_FORMATS:
        return "plain-tiff", input_suffix
    return input_format, input_suffix


def _check_explicit_output(output_path: str, output_format: str, input_count: int, options: Options) -> None:
    if input_count > 1:
        raise InvalidArgumentError(
            f"{output_path}: this names one output, but there are {input_count} inputs. Specify a directory."
        )
    if options.format not in (None, output_format):
        raise InvalidArgumentError(
            t"{output_path}: its suffix disagrees with {Parameter('format', options.format)}. Omit that."
        )


def _check_output_directory(path: str, may_be_file_name: bool) -> None:
    suffix = os.path.splitext(path)[1]
    if may_be_file_name and suffix[1:2].isalpha() and not os.path.isdir(path):
        raise InvalidArgumentError(
            f"{path}: {suffix} is no output format. Choose from {', '.join(formats.FORMAT_BY_SUFFIX)}."
        )
    if os.path.isfile(path):
        raise OutputError(f"{path}: this is a file, and the outputs need a directory. Choose another path.")


def _check_unique_names(names_and_inputs: Iterable[tuple[str, str]]) -> None:
    """Raise if two output names are equal. Case is ignored, as many file systems do."""
    inputs_by_name: dict[str, str] = {}
    for name, input_path in names_and_inputs:
        key = name.casefold()
        if key in inputs_by_name:
            raise InvalidArgumentError(
                t"{inputs_by_name[key]} and {input_path} would both be written as {name}. "
                t"Give them names in a {Parameter('manifest')} or, if they are in different directories, "
                t"pass {Parameter('keep_folders', True)}."
            )
        inputs_by_name[key] = input_path


def _check_output_supported(job: SlideJob) -> None:
    _check_not_http(job.output)
    if storage.is_url(job.output) and not job.is_pyramid:
        raise OutputError(f"{job.output}: only pyramids are written to a URL. Write .zarr, .svs or .tiff.")
    job.options.get_encoding(job.format)  # Raises if the format conflicts with the options.


def _check_not_http(output_path: str) -> None:
    if storage.is_http_url(output_path):
        raise OutputError(f"{output_path}: nothing is written to a web server. Write to a disk or an object store.")

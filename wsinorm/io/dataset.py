"""Building a dataset: pairing image files with their masks, groups and labels."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wsinorm.errors import InputError, InputNotFoundError, MissingColumnError, Parameter, TableError
from wsinorm.io import storage
from wsinorm.io.csv_io import read_table
from wsinorm.io.discovery import find_inputs
from wsinorm.io.file_types import get_slide_stem
from wsinorm.io.readers.masks import read_mask

#: Masks with more distinct values than this are instance masks, whose values are object IDs and not classes.
MAX_CLASS_COUNT = 8
DEFAULT_GROUP_COLUMNS = ("group", "patient")


class Sample(NamedTuple):
    """An image with its annotations."""

    #: The shortest trailing part of `path`, without the extension, that is unique in the dataset.
    name: str
    path: str
    group: str
    #: The path of the mask.
    mask: str | None = None
    #: The mask values that are classes. If empty, all nonzero values form one class.
    classes: tuple[int, ...] = ()
    #: The unit that a train/test split must not divide, if the group table specifies one.
    slide: str = ""
    #: The class of the whole image, if the group table specifies one.
    label: str = ""


def find_samples(
    images: Iterable[storage.PathOrUrl],
    masks: storage.PathOrUrl | None = None,
    groups: storage.PathOrUrl | None = None,
    group_column: str | None = None,
) -> list[Sample]:
    """Find the images, and pair each with its mask in `masks` and its row in the CSV file `groups`.

    Without `groups`, each directory is a group. If every image has its own directory, all images form one group.
    """
    mask_paths = set() if masks is None else set(_find_image_paths([masks]))
    paths = [path for path in _find_image_paths(images) if path not in mask_paths]
    if not paths:
        raise InputError(f"{masks}: every image is also a mask. Keep the masks in a separate directory.")
    names = _compute_unique_names(paths)
    matcher = _PathMatcher(paths, names)
    group_names = _group_by_directory(paths) if groups is None else _read_groups(groups, group_column, matcher)

    image_masks = matcher.match([(path, path) for path in sorted(mask_paths)], str(masks), "masks", InputError)
    if masks is not None and not any(image_masks):
        raise InputNotFoundError(
            f"{masks}: no mask has the name of an image. Expected a name such as {get_slide_stem(paths[0])}.png."
        )
    classes = _find_class_values([mask for mask in image_masks if mask])
    samples = [
        Sample(name, path, group, mask, classes)
        for name, path, group, mask in zip(names, paths, group_names, image_masks, strict=True)
    ]
    if groups is None:
        return samples
    return _add_slides_and_labels(samples, groups, matcher)


class _PathMatcher:
    """Assigns values that are keyed by partial paths, such as masks and table cells, to the images."""

    def __init__(self, paths: Sequence[str], names: Sequence[str]) -> None:
        self.names = names
        self._components = [_split_path(path) for path in paths]
        self._stem_counts = Counter(components[-1] for components in self._components)

    def match(
        self, entries: Iterable[tuple[str, str]], source: str, plural_noun: str, error_type: type[InputError]
    ) -> list[str | None]:
        """Return each image's value among the (path, value) `entries`, or None if no entry has the image's stem.

        The entry with the most trailing path components in common wins. An ambiguous match raises `error_type`,
        with `source` and `plural_noun` in the message.
        """
        entries_by_stem = defaultdict(list)
        for path, value in entries:
            entry_components = _split_path(path)
            entries_by_stem[entry_components[-1]].append((entry_components, value))

        matches = []
        for name, components in zip(self.names, self._components, strict=True):
            stem = components[-1]
            values_by_depth = defaultdict(set)
            for entry_components, value in entries_by_stem[stem]:
                values_by_depth[_count_common_suffix(components, entry_components)].add(value)
            depth = max(values_by_depth, default=0)
            values = values_by_depth[depth]
            if len(values) > 1:
                raise error_type(f"{source}: {name} has {len(values)} {plural_noun}, expected 1. Remove the others.")
            if depth == 1 and self._stem_counts[stem] > 1:
                raise error_type(
                    f"{source}: several images are named {stem}, so their {plural_noun} must include the directory, "
                    f"as in {name}."
                )
            matches.append(values.pop() if values else None)
        return matches

    def match_column(
        self, rows: Sequence[Mapping[str, str]], column: str, table: storage.PathOrUrl, plural_noun: str
    ) -> list[str | None]:
        """Return each image's value in `column`, for rows that identify images by the column "image"."""
        entries = [(row["image"], _normalize_text(row[column])) for row in rows]
        return self.match(entries, str(table), plural_noun, TableError)


def _check_exists(path: storage.PathOrUrl) -> None:
    if not storage.exists(storage.normalize_path(path)):
        raise InputNotFoundError(f"{path}: there is no such file or directory. Check the path.")


def _find_image_paths(locations: Iterable[storage.PathOrUrl]) -> list[str]:
    locations = list(locations)
    for location in locations:
        _check_exists(location)
    return [image.path for image in find_inputs(locations)]


def _normalize_text(text: str) -> str:
    """Compose the accents that macOS decomposes, and replace the no-break spaces that spreadsheets insert."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _split_path(path: str) -> tuple[str, ...]:
    """Return the directories and the stem of a POSIX or Windows path."""
    *directories, file_name = _normalize_text(path).replace("\\", "/").split("/")
    return (*directories, get_slide_stem(file_name))


def _count_common_suffix(first: Sequence[str], second: Sequence[str]) -> int:
    count = 0
    for first_component, second_component in zip(reversed(first), reversed(second), strict=False):
        if first_component != second_component:
            break
        count += 1
    return count


def _compute_unique_names(paths: Sequence[str]) -> list[str]:
    """Return the stems, prefixed with as many parent directories as are necessary to make them unique."""
    split_paths = [_split_path(path) for path in paths]
    max_depth = max(map(len, split_paths))
    for depth in range(1, max_depth + 1):
        names = ["/".join(components[-depth:]) for components in split_paths]
        if len(set(names)) == len(names):
            return names
    duplicate, _ = Counter(names).most_common(1)[0]
    raise InputError(f"{duplicate}: two images differ only in their suffix. Rename or remove one.")


def _group_by_directory(paths: Sequence[str]) -> list[str]:
    directories = [os.path.dirname(path) for path in paths]
    distinct_directories = sorted(set(directories))
    group_names = dict(zip(distinct_directories, _compute_unique_names(distinct_directories), strict=True))
    if len(distinct_directories) == len(paths):
        return ["all"] * len(paths)
    return [group_names[directory] for directory in directories]


def _read_groups(table: storage.PathOrUrl, group_column: str | None, matcher: _PathMatcher) -> list[str]:
    """Return each image's group, from `group_column` or from the first default column that has values."""
    _check_exists(table)
    columns = (group_column.lower(),) if group_column else DEFAULT_GROUP_COLUMNS
    rows = read_table(table, ["image"], columns)
    filled_columns = [column for column in columns if any(row[column] for row in rows)]
    if not filled_columns:
        raise MissingColumnError(
            t"{table}: the column {columns[0]!r} is missing or empty. Specify the column with "
            t"{Parameter('group_column')}."
        )
    groups = matcher.match_column(rows, filled_columns[0], table, "groups")
    ungrouped = [name for name, group in zip(matcher.names, groups, strict=True) if not group]
    if ungrouped:
        raise TableError(
            f"{table}: {len(ungrouped)} of the images have no group, such as {ungrouped[0]}. Add a row for each."
        )
    return [group or "" for group in groups]


def _add_slides_and_labels(samples: Sequence[Sample], table: storage.PathOrUrl, matcher: _PathMatcher) -> list[Sample]:
    """Set `slide` and `label`. The patient takes precedence over the slide, unless the patients are the groups."""
    rows = read_table(table, ["image"], ["slide", "patient", "label"])
    slides = matcher.match_column(rows, "slide", table, "slides")
    patients = matcher.match_column(rows, "patient", table, "patients")
    labels = matcher.match_column(rows, "label", table, "labels")
    if patients == [sample.group for sample in samples]:
        patients = slides
    return [
        sample._replace(slide=patient or slide or "", label=label or "")
        for sample, slide, patient, label in zip(samples, slides, patients, labels, strict=True)
    ]


def _find_class_values(mask_paths: Iterable[str]) -> tuple[int, ...]:
    """Return the sorted nonzero mask values, or an empty tuple for binary masks and instance masks."""
    values: set[int] = set()
    max_values_per_mask = 0
    for path in mask_paths:
        mask_values = set(np.unique(read_mask(path)).tolist()) - {0}
        values |= mask_values
        max_values_per_mask = max(max_values_per_mask, len(mask_values))
        if len(values) > MAX_CLASS_COUNT:
            return ()
    # Annotation tools encode the foreground of a binary mask as either 1 or 255.
    is_binary = len(values) < 2 or (values == {1, 255} and max_values_per_mask == 1)
    return () if is_binary else tuple(sorted(values))

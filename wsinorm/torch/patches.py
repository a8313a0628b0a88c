"""A dataset of normalized patches from many slides, without a copy on disk."""

import logging
import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from wsinorm._utils.console import show_log
from wsinorm._utils.geometry import Size
from wsinorm.engine.arguments import Fittable, PathOrUrl, Stains
from wsinorm.engine.auto_stains import get_fitted_stain_set
from wsinorm.engine.earlier_outputs import find_source_slides
from wsinorm.engine.fit import fit_slide
from wsinorm.engine.profile_cache import (
    REFERENCE_FILE,
    check_inspection_directory,
    find_cached_fit,
    find_cached_profile,
)
from wsinorm.engine.profile_resolver import check_icc_setting, load_stored_profile, resolve_profile
from wsinorm.engine.stain_remedies import advise_auto_stains
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.engine.transforms.normalizer_factory import resolve_normalizer
from wsinorm.errors import (
    InputError,
    InvalidArgumentError,
    Message,
    Parameter,
    WsinormError,
    format_error,
    prefix_errors,
    warn,
)
from wsinorm.executors.base import count_available_cores
from wsinorm.io import storage
from wsinorm.io.readers.resample import read_scaled_region
from wsinorm.io.slide_ref import SlideRef
from wsinorm.methods.profile import Profile, warn_about_cohort_flags
from wsinorm.methods.settings import AUTO_STAINS, FitOptions
from wsinorm.torch.coordinates import PatchLayout, SlideCoords, check_tiling_options, create_patch_layout
from wsinorm.torch.tensors import copy_rgb_to_tensor

logger = logging.getLogger(__name__)

#: An error or a warning lists at most this many slides.
MAX_LISTED_SLIDES = 20
MAX_PATCH_SIZE = 16384

#: One slide's entry in `sources`: its profile, the path of one, or None to fit the slide.
type SlideSource = Profile | PathOrUrl | None


class _PreparedSlide(NamedTuple):
    ref: SlideRef
    normalizer: Normalizer
    layout: PatchLayout


class Patches(Dataset[dict[str, Any]]):
    """Normalized patches of many slides, in the order of the slides.

    An item has the "image" as uint8 of shape (3, size, size), the index of its "slide", and its top-left corner "xy" in
    level-0 pixels. The constructor opens and fits all slides in parallel, and lists any unusable ones in one error.

    Parameters
    ----------
    slides : list of paths, or a directory
    size : int, optional
        The width and height of a patch in pixels. By default it is 256, or the size in a coordinate file.
    mpp : float, optional
        The patches' pixel size in micrometers, to which level 0 is resampled. By default it is each slide's own.
    reference : Profile, path, array or str, optional
        As for `wsinorm.open`, as are `method`, `stains`, `icc` and `source_mpp`.
    coords : list, optional
        For each slide, an array of shape (n, 2) with level-0 x and y, an .h5 file from CLAM, TRIDENT or STAMP, or None
        to tile its tissue.
    sources : list, or a directory, optional
        For each slide, its Profile, that profile's path, or None to fit it. Or the output of `wsinorm inspect`.
    transform : callable, optional
        A function to apply to each image.
    stride : int, optional
        The distance between adjacent patches when tissue is tiled, by default `size`.
    min_tissue : float, optional
        The fraction of such a patch that must be tissue, by default 0.5. This and `stride` are errors if every slide
        has `coords`.
    progress : bool
        Show a progress bar while the slides are prepared, if that takes more than a second.

    Examples
    --------
    >>> from wsinorm.torch import Patches
    >>> data = Patches(["slide.svs"], size=128, mpp=1.0, reference="ref.svs")
    >>> data[0]["image"].shape, data[0]["slide"]
    (torch.Size([3, 128, 128]), 0)
    """

    def __init__(
        self,
        slides: PathOrUrl | Sequence[PathOrUrl],
        size: int | None = None,
        mpp: float | None = None,
        reference: Fittable | None = None,
        coords: Sequence[np.ndarray | PathOrUrl | None] | None = None,
        sources: PathOrUrl | Sequence[Profile | PathOrUrl | None] | None = None,
        transform: Callable[[torch.Tensor], object] | None = None,
        *,
        method: str | None = None,
        stains: Stains | None = None,
        icc: bool = False,
        source_mpp: float | None = None,
        stride: int | None = None,
        min_tissue: float | None = None,
        progress: bool = True,
    ) -> None:
        _check_pixel_length("size", size)
        _check_pixel_length("stride", stride)
        #: The slides' paths. An item's "slide" is an index into this list.
        self.slides = _find_slide_paths(slides)
        self.transform = transform

        inspection_directory = None
        if isinstance(sources, str | os.PathLike):
            inspection_directory = sources
            sources = None
        coords_per_slide = _expand_per_slide("coords", coords, len(self.slides))
        source_per_slide = _expand_per_slide("sources", sources, len(self.slides))
        check_tiling_options(coords_per_slide, stride, min_tissue)

        # Fit settings that were left unspecified follow the first slide's stored profile, if it has one.
        fit_options = FitOptions(method=method, stains=stains)
        if inspection_directory is None:
            first_profile = load_stored_profile(source_per_slide[0])
        else:
            first_profile, fit_options = _follow_inspection(inspection_directory, self.slides[0], icc, fit_options)
        normalizer = resolve_normalizer(reference, first_profile, icc, fit_options=fit_options)

        def prepare_slide(path: str, slide_coords: SlideCoords, source: SlideSource) -> _PreparedSlide:
            ref = SlideRef.from_path(path, source_mpp, icc).pin()
            slide = ref.open()
            layout = create_patch_layout(slide, slide_coords, size, mpp, stride, min_tissue)
            logger.debug("%s: %d patches of %d px", path, len(layout.corners), layout.size)
            if normalizer.is_identity:
                return _PreparedSlide(ref, normalizer, layout)
            request = normalizer.fit_request
            if inspection_directory is not None:
                source = find_cached_profile(inspection_directory, ref, request)
            with advise_auto_stains(normalizer):
                profile = fit_slide(slide, request) if source is None else resolve_profile(source, request, icc)
            check_icc_setting(profile, icc)
            return _PreparedSlide(ref, normalizer.with_source(profile), layout)

        with show_log(progress):
            self._prepared = _prepare_slides(prepare_slide, self.slides, coords_per_slide, source_per_slide, progress)
        _check_prepared_slides(self._prepared)
        #: The index of each slide's first patch, followed by the total number of patches.
        self._start_indices = np.cumsum([0, *self.counts])

    @property
    def profiles(self) -> list[Profile]:
        """The profile of each slide. Pass them as `sources` to skip fitting, or as the `cohort` of `Augment`."""
        return [slide.normalizer.profile for slide in self._prepared]

    @property
    def reference(self) -> Profile:
        """The profile that the patches are normalized to. With stains="auto", that of the first slide's stain set."""
        return self._prepared[0].normalizer.reference

    @property
    def stain_sets(self) -> list[str | None]:
        """The stain set of each slide, such as "he", "hdab" or "other". It is None with the method "none"."""
        return [get_fitted_stain_set(profile) for profile in self.profiles]

    @property
    def counts(self) -> list[int]:
        """The number of patches of each slide."""
        return [len(slide.layout.corners) for slide in self._prepared]

    def __len__(self) -> int:
        return int(self._start_indices[-1])

    def __repr__(self) -> str:
        return f"<Patches: {len(self):,} of {self._prepared[0].layout.size} px, from {len(self.slides):,} slides>"

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]  # Resolves a negative index, and raises IndexError like a list.
        slide_index = int(self._start_indices.searchsorted(index, "right")) - 1
        ref, normalizer, layout = self._prepared[slide_index]
        x, y = layout.corners[index - self._start_indices[slide_index]].tolist()

        pixels = read_scaled_region(ref.open(), (x, y), layout.level, Size(layout.size, layout.size), layout.scale)
        image = torch.from_numpy(np.empty((3, layout.size, layout.size), np.uint8))
        copy_rgb_to_tensor(normalizer(pixels), image)
        return {
            "image": self.transform(image) if self.transform else image,
            "slide": slide_index,
            "xy": torch.from_numpy(np.array([x, y], np.int64)),
        }


def _follow_inspection(
    directory: PathOrUrl, first_slide: str, icc: bool, fit_options: FitOptions
) -> tuple[Profile | None, FitOptions]:
    """Return a profile that has the settings of an inspection, and `fit_options` with its stains="auto", if any."""
    check_inspection_directory(directory)
    fit = find_cached_fit(directory, SlideRef.from_path(first_slide, icc=icc))
    if fit is None:
        # The slide is new, or an earlier version has inspected it.
        reference_path = storage.join_path(storage.normalize_path(directory), REFERENCE_FILE)
        is_usable = storage.exists(reference_path) and not fit_options.get_stated_fields()
        return Profile.load(reference_path) if is_usable else None, fit_options
    if fit.is_recognized and fit_options.stains is None:
        fit_options = replace(fit_options, stains=AUTO_STAINS)
    return fit.profile, fit_options


def _check_pixel_length(name: str, value: int | None) -> None:
    if value is not None and not 1 <= operator.index(value) <= MAX_PATCH_SIZE:
        raise InvalidArgumentError(t"{Parameter(name)} must be between 1 and {MAX_PATCH_SIZE}, got {value}.")


def _find_slide_paths(slides: PathOrUrl | Sequence[PathOrUrl]) -> list[str]:
    if storage.is_path_or_url(slides):
        slides = find_source_slides(slides)
    paths = [storage.normalize_path(path) for path in storage.to_path_list(slides)]
    if not paths:
        raise InvalidArgumentError(t"{Parameter('slides')} is empty. Pass at least one slide.")
    return paths


def _expand_per_slide[Value](name: str, values: Sequence[Value] | None, slide_count: int) -> list[Value | None]:
    """Return the argument `name` as a list with one entry per slide. None becomes a list of None."""
    if values is None:
        return [None] * slide_count
    is_single_path = isinstance(values, str | os.PathLike)
    if is_single_path or len(values) != slide_count:
        received = "a single path" if is_single_path else f"a list of {len(values):,}"
        raise InvalidArgumentError(
            t"{Parameter(name)} must be a list with an entry for each of the {slide_count:,} slides, got {received}."
        )
    return list(values)


def _prepare_slides(
    prepare_slide: Callable[[str, SlideCoords, SlideSource], _PreparedSlide],
    paths: Sequence[str],
    coords: Sequence[SlideCoords],
    sources: Sequence[SlideSource],
    progress: bool,
) -> list[_PreparedSlide]:
    """Call `prepare_slide` for all slides in parallel. Raise one InputError that lists the slides that failed."""

    def try_prepare_slide(path: str, slide_coords: SlideCoords, source: SlideSource) -> _PreparedSlide | Message:
        try:
            with prefix_errors(path):
                return prepare_slide(path, slide_coords, source)
        except (WsinormError, OSError) as error:
            return format_error(error)

    thread_count = count_available_cores()
    with ThreadPoolExecutor(thread_count, "wsinorm-slide") as pool:
        pending = pool.map(try_prepare_slide, paths, coords, sources, buffersize=4 * thread_count)
        results = list(tqdm(pending, desc="Slides", total=len(paths), leave=False, delay=1, disable=not progress))

    failures = [result for result in results if isinstance(result, Message)]
    if failures:
        parts = [f"{len(failures):,} of {len(paths):,} slides cannot be used. Fix or remove them."]
        for failure in failures[:MAX_LISTED_SLIDES]:
            parts += ["\n", failure]
        if len(failures) > MAX_LISTED_SLIDES:
            parts.append("\n...")
        raise InputError(Message(*parts))
    return [result for result in results if isinstance(result, _PreparedSlide)]


def _check_prepared_slides(slides: Sequence[_PreparedSlide]) -> None:
    """Raise if the patch sizes differ. Warn about slides without patches, and about QC flags."""
    sizes = sorted({slide.layout.size for slide in slides})
    if len(sizes) > 1:
        raise InvalidArgumentError(
            t"the coordinate files have different patch sizes, {sizes} px. Pass one {Parameter('size')} for all."
        )
    empty_paths = [slide.ref.path for slide in slides if len(slide.layout.corners) == 0]
    if empty_paths:
        listed_paths = ", ".join(empty_paths[:MAX_LISTED_SLIDES])
        warn(f"{len(empty_paths):,} of {len(slides):,} slides have no patches: {listed_paths}")
    warn_about_cohort_flags({slide.ref.path: slide.normalizer.profile.flags for slide in slides})

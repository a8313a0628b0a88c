"""Transforms that normalize or augment the images of a training sample."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from wsinorm.color.density import Float64Array
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.color.pixels import Pixels
from wsinorm.engine.arguments import Compatible, Fittable, Stains
from wsinorm.engine.arrays import get_per_image_sources
from wsinorm.engine.augmentation import (
    SOURCE_FIT_SETTINGS,
    check_strength,
    create_random_stain_map,
    get_augmentation_stains,
)
from wsinorm.engine.fit import fit_slide
from wsinorm.engine.profile_resolver import load_stored_profile, resolve_profile
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.engine.transforms.normalizer_factory import resolve_normalizer
from wsinorm.errors import StainMismatchError, warn
from wsinorm.io.readers.slide import ArraySlide
from wsinorm.methods.profile import Profile, warn_about_flags
from wsinorm.methods.settings import FitOptions
from wsinorm.sampling.background import estimate_background
from wsinorm.torch.batches import RgbGetter, map_batch_colors
from wsinorm.torch.cohort import ReferenceCohort
from wsinorm.torch.samples import map_images
from wsinorm.torch.seeds import WorkerStartCounter
from wsinorm.torch.tensors import apply_as_batch

DEFAULT_STRENGTH = 0.3
#: An image's background is estimated from about this many of its rows and columns.
BACKGROUND_SAMPLE_SIZE = 56
#: Much of a fit holds the GIL, so threads slow it down unless an image has this many pixels per thread.
MIN_FIT_PIXELS_PER_THREAD = 50_000

#: One source per image of a batch. None means that the image has no source.
type Sources = Sequence[Fittable | None]
#: Maps a batch of shape (n, 3, height, width) and its sources to a batch of the same shape.
type BatchTransform = Callable[[Tensor, Sources], Tensor]


class _ColorTransform(torch.nn.Module):
    """The base of transforms that change the images of a sample, and pass its other values through."""

    def forward(self, *inputs: Any, source: Fittable | Sources | None = None) -> Any:
        """Return `inputs` with each image transformed. `source` applies to all images, or is a list for a batch."""
        return map_images(inputs, partial(self._transform_images, source=source))

    def _transform_images(self, images: list[Any], source: Any) -> list[Any]:
        transform = self._create_batch_transform()

        def transform_batch(batch: Tensor) -> Tensor:
            sources = get_per_image_sources(source, tuple(batch.shape))
            if sources is None:
                sources = [source] * len(batch)
            return transform(batch, sources)

        return [apply_as_batch(image, transform_batch) for image in images]

    def _create_batch_transform(self) -> BatchTransform:
        """Return the function to apply to every image or batch of one sample."""
        raise NotImplementedError


class Normalize(_ColorTransform):
    """Normalize images to a reference, with the same values as `wsinorm.normalize`.

    Call it as ``module(*inputs, source=None)``. An image is a Pillow image or a tensor of shape (..., 3, height,
    width), as uint8 or as floats from 0 to 1, and the result has its type and device. As in torchvision's
    transforms.v2, the inputs may have any structure, and masks, boxes and labels are passed through.

    `source` is keyword-only: a Profile or a path, or a list with one for each image of a batch. Without it, each image
    is fitted separately on the CPU, and one that does not show the expected stain passes unchanged, with a warning.
    With ``stains="auto"``, such an image is normalized as it is recognized.

    Parameters
    ----------
    reference : Profile, path, array or str, optional
        As for `wsinorm.normalize`, as are `method`, `stains` and `compatible`.

    Examples
    --------
    >>> import torch, wsinorm.torch
    >>> image = torch.from_numpy(np.array(Image.open("patches/0.png"))).permute(2, 0, 1)
    >>> wsinorm.torch.Normalize("ref.svs")(image / 255).shape
    torch.Size([3, 256, 256])
    """

    def __init__(
        self,
        reference: Fittable | None = None,
        method: str | None = None,
        *,
        stains: Stains | None = None,
        compatible: Compatible | None = None,
    ) -> None:
        super().__init__()
        self._fit_options = FitOptions(method=method, stains=stains, compatible=compatible)
        self._normalizer = resolve_normalizer(reference, fit_options=self._fit_options)
        self._reference = reference

    @override
    def extra_repr(self) -> str:
        return f"method={self._normalizer.reference.method!r}"

    @override
    def _create_batch_transform(self) -> BatchTransform:
        return self._normalize_batch

    def _normalize_batch(self, batch: Tensor, sources: Sources) -> Tensor:
        normalizer = self._normalizer
        if normalizer.is_identity:
            return batch.clone(memory_format=torch.contiguous_format)
        first_profile = load_stored_profile(sources[0])
        if first_profile is not None and not _has_reference_for(normalizer, first_profile):
            # Settings that were left unspecified follow the source, so the reference is resolved again.
            normalizer = resolve_normalizer(self._reference, first_profile, fit_options=self._fit_options)
        return _normalize_images(batch, [normalizer] * len(batch), sources)


class Augment(_ColorTransform):
    """Randomly vary the stains of images, as if another lab had stained them. The background is unchanged.

    Call it like `Normalize`. With a source, the slide's own stain vectors are varied. Without one, published vectors
    are varied, which requires no fit.

    Parameters
    ----------
    strength : float, optional
        From 0 to 2, as for `wsinorm.augment`. By default it is 0.3, or 0 with a `cohort`.
    generator : torch.Generator, optional
        By default PyTorch's global generator is used. In both cases, a loader's workers and epochs differ.
    cohort : list of Profiles or paths, or a directory, optional
        Each image is first normalized to a random member with the same stains as its source. Without a source, a
        cohort of several stain sets uses its H&E members. A directory from `wsinorm inspect` gives the current rows of
        its slides.csv.

    Examples
    --------
    >>> import torch, wsinorm.torch
    >>> image = torch.from_numpy(np.array(Image.open("patches/0.png"))).permute(2, 0, 1)
    >>> wsinorm.torch.Augment(cohort=["ref.svs", "slide.svs"])(image).dtype
    torch.uint8
    """

    def __init__(
        self, strength: float | None = None, generator: torch.Generator | None = None, *, cohort: Fittable | None = None
    ) -> None:
        super().__init__()
        if strength is None:
            strength = DEFAULT_STRENGTH if cohort is None else 0.0
        check_strength(strength)
        self.strength = strength
        self.generator = generator
        self._cohort = None if cohort is None else ReferenceCohort(cohort)
        self._worker_starts = None if generator is None else WorkerStartCounter()

    @override
    def extra_repr(self) -> str:
        if self._cohort is None:
            return f"strength={self.strength}"
        return f"strength={self.strength}, {self._cohort}"

    @override
    def _create_batch_transform(self) -> BatchTransform:
        # As in torchvision, the images of one sample share their random parameters. Those of one batch do not.
        seeds: list[list[int]] = []

        def augment_with_shared_seeds(batch: Tensor, sources: Sources) -> Tensor:
            if len(batch) > len(seeds):
                seeds.extend(self._draw_seeds(len(batch) - len(seeds)))
            rngs = [np.random.default_rng(seed) for seed in seeds[: len(batch)]]
            return self._augment_batch(batch, sources, rngs)

        return augment_with_shared_seeds

    def _draw_seeds(self, count: int) -> list[list[int]]:
        generator_device = self.generator.device if self.generator else "cpu"
        seeds = torch.randint(1 << 62, (count,), generator=self.generator, device=generator_device).tolist()
        worker_entropy = self._worker_starts.get_entropy() if self._worker_starts else []
        return [[seed, *worker_entropy] for seed in seeds]

    def _augment_batch(self, batch: Tensor, sources: Sources, rngs: Sequence[np.random.Generator]) -> Tensor:
        if self._cohort is not None:
            source_profiles = _load_sources(sources, self._cohort.load_source)
            normalizers = []
            for profile, rng in zip(source_profiles, rngs, strict=True):
                candidates = self._cohort.get_normalizers(profile)
                normalizers.append(candidates[rng.integers(len(candidates))])
            batch = _normalize_images(batch, normalizers, source_profiles)
            if self.strength == 0:
                return batch
            # Each image now has the stains of its reference.
            sources = [normalizer.reference for normalizer in normalizers]

        profiles = _load_sources(sources, lambda source: resolve_profile(source, SOURCE_FIT_SETTINGS))
        factories = [partial(self._create_stain_map, profile, rng) for profile, rng in zip(profiles, rngs, strict=True)]
        return map_batch_colors(batch, factories)

    def _create_stain_map(self, profile: Profile | None, rng: np.random.Generator, get_rgb: RgbGetter) -> ColorFunction:
        if profile is not None:
            return create_random_stain_map(get_augmentation_stains(profile), profile.white, self.strength, rng)
        rgb = get_rgb()
        step = max(min(rgb.shape[:2]) // BACKGROUND_SAMPLE_SIZE, 1)
        subsampled = rgb[::step, ::step]
        background, _ = estimate_background(subsampled, np.ones(subsampled.shape[:2], np.bool_))
        return create_random_stain_map(self._published_stains, np.array(background), self.strength, rng)

    @cached_property
    def _published_stains(self) -> Float64Array:
        return SOURCE_FIT_SETTINGS.expected_stains


def _has_reference_for(normalizer: Normalizer, source: Profile) -> bool:
    return normalizer.with_stain_set(source.fitted_with.stain_set or "he").reference.settings == source.settings


def _load_sources(sources: Sources, load: Callable[[Fittable], Profile]) -> list[Profile | None]:
    """Call `load` once per distinct source. None stays None."""
    distinct_sources = {id(source): source for source in sources if source is not None}
    profiles = {key: load(source) for key, source in distinct_sources.items()}
    return [profiles.get(id(source)) for source in sources]


def _normalize_images(batch: Tensor, normalizers: Sequence[Normalizer], sources: Sources) -> Tensor:
    """Normalize each image of `batch`, (n, 3, height, width), with its normalizer and its source."""
    request = normalizers[0].fit_request
    profiles = _load_sources(sources, lambda source: resolve_profile(source, request))
    max_threads = None
    if any(profile is None for profile in profiles):
        pixel_count = batch.shape[-2] * batch.shape[-1]
        max_threads = max(pixel_count // MIN_FIT_PIXELS_PER_THREAD, 1)
    factories = [
        partial(_create_image_normalizer, normalizer, profile)
        for normalizer, profile in zip(normalizers, profiles, strict=True)
    ]
    return map_batch_colors(batch, factories, max_threads)


def _create_image_normalizer(normalizer: Normalizer, profile: Profile | None, get_rgb: RgbGetter) -> Normalizer | None:
    """Return `normalizer` with `profile` as its source, or else the image's own fit. Return None for another stain."""
    if profile is not None:
        return normalizer.with_source(profile)
    try:
        profile = fit_slide(ArraySlide(Pixels(get_rgb())), normalizer.fit_request)
    except StainMismatchError as error:
        # `reason` is equal for many images, so Python shows this warning once and not for each patch.
        warn(f"an image passes unchanged, because {error.reason}.")
        return None
    if "not-he" in profile.flags:
        warn_about_flags(["not-he"])
    return normalizer.with_single_use_source(profile)

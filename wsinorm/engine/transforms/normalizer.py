"""The transform that normalizes: RGB to RGB in the reference's colors."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self, override

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm._utils.jit import as_read_only, kernel
from wsinorm.color.linear import DirectColorFunction
from wsinorm.color.lut_cache import CachedLUT, ColorFunction
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.engine.auto_stains import AutoFitSettings, AutoReferences, get_stain_set_name
from wsinorm.engine.profile_resolver import (
    load_output_reference,
    load_stored_profile,
    resolve_fit_settings,
    resolve_profile,
    resolve_reference,
)
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import Parameter, ProfileMismatchError
from wsinorm.methods import apply_control, check_profile_pair, compute_diagnostics, create_color_function
from wsinorm.methods.identity import create_identity_profile
from wsinorm.methods.mapping import check_stains_match
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import AUTO_STAINS, NO_FIT_OPTIONS, FitOptions, FitSettings

#: Each LUT takes up to 64 MiB.
MAX_CACHED_LUTS = 4

#: Patches that share a fit would otherwise each repeat these calls. A color function takes about 64 KiB.
_get_cached_diagnostics = lru_cache(maxsize=2048)(compute_diagnostics)
_get_cached_color_function = lru_cache(maxsize=2048)(create_color_function)
#: The hashes of the (source, reference) pairs of the most recently normalized images.
_recent_profile_pairs: deque[int] = deque(maxlen=8 * MAX_CACHED_LUTS)

#: Maps RGB of shape (height, width, 3), optionally into a given array.
type _PixelMapper = Callable[[UInt8Array, UInt8Array | None], UInt8Array]


@dataclass(frozen=True, kw_only=True)
class Normalizer(Transform):
    """Maps the source's colors to the reference's. Only the profiles are pickled; each process fills its own LUT."""

    fit_settings: FitSettings = field()
    reference: Profile = field()
    #: Whether it is for a single image, whose LUT would only evict those of slides from the cache.
    is_single_use: bool = field(default=False, compare=False)
    #: Set for stains="auto". `fit_settings` and `reference` are then those of the currently selected stain set.
    auto_references: AutoReferences | None = None

    @staticmethod
    def from_options(
        reference: object = None,
        source: object = None,
        icc: bool = False,
        control: object = None,
        fit_options: FitOptions = NO_FIT_OPTIONS,
    ) -> Normalizer:
        """Create a normalizer for one stain set. `normalizer_factory.resolve_normalizer` also accepts "auto".

        Each of `reference`, `source` and `control` is a Profile, a path, an array or None. The method "none" reads
        none of them, so that a control arm can repeat another run's arguments.
        """
        if fit_options.method == IDENTITY_METHOD:
            fit_options.apply_to()  # Validates the other options.
            return Normalizer.create_identity()
        reference = load_output_reference(reference)
        stored_reference = load_stored_profile(reference)
        stored_source = load_stored_profile(source, fit_options)
        settings = resolve_fit_settings(stored_reference, stored_source or load_stored_profile(control), fit_options)
        if settings.method == IDENTITY_METHOD:
            return Normalizer.create_identity()

        reference_profile = resolve_reference(reference, settings, icc)
        source_profile = None
        if source is not None:
            source_profile = resolve_profile(stored_source or source, settings, icc)
        check_profile_pair(source_profile or reference_profile, reference_profile, settings.method)
        if source_profile is None:
            check_stains_match(settings, reference_profile.fitted_with)

        if control is not None:
            control_profile = resolve_profile(control, settings, icc)
            check_profile_pair(control_profile, reference_profile, settings.method)
            reference_profile = apply_control(reference_profile, control_profile)
        return Normalizer(fit_settings=settings, source=source_profile, reference=reference_profile)

    @staticmethod
    def create_identity() -> Normalizer:
        """Return the normalizer of the method "none". It has a source already, so no slide is fitted."""
        profile = create_identity_profile()
        return Normalizer(fit_settings=profile.fitted_with, source=profile, reference=profile)

    @property
    @override
    def is_identity(self) -> bool:
        return self.fit_settings.method == IDENTITY_METHOD

    @property
    @override
    def recognizes_stains(self) -> bool:
        return self.auto_references is not None

    @override
    def with_stain_set(self, stain_set: str) -> Self:
        """Return a copy with the settings and the reference of `stain_set`. A source of another one is dropped."""
        if self.auto_references is None:
            return self
        settings = AutoFitSettings.from_settings(self.fit_settings).get_settings(stain_set)
        source = self.source if settings == self.fit_settings else None
        reference = self.auto_references.get_reference(settings)
        return replace(self, fit_settings=settings, reference=reference, source=source)

    def with_auto_reference(self, reference: Profile) -> Self:
        """Return a copy in which `reference` applies to its own stain set. `auto_references` must be set."""
        assert self.auto_references is not None
        normalizer = replace(self, auto_references=self.auto_references.with_profile(reference))
        return normalizer.with_stain_set(get_stain_set_name(self.fit_settings))

    @override
    def with_source(self, source: Profile) -> Self:
        """Return a copy with `source` set. Raise if its method or stains differ from those of its reference."""
        if self.is_identity:
            return self
        normalizer = self._select_stain_set(source)
        check_profile_pair(source, normalizer.reference, self.fit_settings.method)
        return replace(normalizer, source=source)

    @override
    def with_single_use_source(self, source: Profile) -> Self:
        return replace(self._select_stain_set(source), source=source, is_single_use=True)

    def __call__(self, pixels: Pixels, out: UInt8Array | None = None) -> UInt8Array:
        """Return normalized RGB of shape (height, width, 3). A fourth channel of `out` is made opaque."""
        return self._map_pixels(self._select_mapper(), pixels, out)

    @override
    def apply(self, pixels: Pixels, region: Region, out: NDArray[Any]) -> None:
        mapper = _copy_pixels if self.is_identity else _get_shared_lut(self.source, self.reference)
        self._map_pixels(mapper, pixels, out)

    @override
    def compute_diagnostics(self) -> dict[str, Any]:
        if self.is_single_use:
            return compute_diagnostics(self.profile, self.reference, self.color_function)
        return _get_cached_diagnostics(self.profile, self.reference)

    @property
    def color_function(self) -> ColorFunction:
        """The method's function from the source's colors to the reference's."""
        if self.is_single_use:
            return self._single_use_color_function
        return _get_cached_color_function(self.profile, self.reference)

    @cached_property
    def _single_use_color_function(self) -> ColorFunction:
        return create_color_function(self.profile, self.reference)

    def _select_stain_set(self, source: Profile) -> Self:
        if self.auto_references is None or source.stain_names == self.fit_settings.stain_names:
            return self
        if source.fitted_with.stain_set is None:
            raise ProfileMismatchError(
                t"the source profile has unnamed stains, for which {Parameter('stains', AUTO_STAINS)} has no "
                t"reference. Omit {Parameter('stains')}."
            )
        return self.with_stain_set(source.fitted_with.stain_set)

    def _select_mapper(self) -> _PixelMapper:
        """Use the shared LUT only if it is likely to be reused before other profile pairs evict it."""
        if self.is_identity:
            return _copy_pixels
        if not self.is_single_use:
            _recent_profile_pairs.append(hash((self.source, self.reference)))
            # The copy is atomic, whereas other threads may append during an iteration.
            if len(set(_recent_profile_pairs.copy())) <= MAX_CACHED_LUTS:
                return _get_shared_lut(self.source, self.reference)
        function = self.color_function
        if isinstance(function, DirectColorFunction):
            return partial(_apply_without_lut, function)
        return CachedLUT(function)

    def _map_pixels(self, mapper: _PixelMapper, pixels: Pixels, out: UInt8Array | None) -> UInt8Array:
        out = mapper(pixels.composite_over(self.profile.white), out)
        if pixels.alpha is not None:
            out[pixels.alpha == 0] = 255
        return out


@lru_cache(maxsize=MAX_CACHED_LUTS)
def _get_shared_lut(source: Profile, reference: Profile) -> CachedLUT:
    return CachedLUT(_get_cached_color_function(source, reference))


def _copy_pixels(rgb: UInt8Array, out: UInt8Array | None) -> UInt8Array:
    if out is None:
        return rgb.copy()
    if out.strides[1:] == rgb.strides[1:] == (3, 1):
        np.copyto(out, rgb)
        return out
    # Like CachedLUT, this sets the padding byte of an RGBX buffer, of which `out` may show only three channels.
    has_padding = out.strides[1:] == (4, 1)
    _copy_channels(as_read_only(rgb), as_strided(out, (*out.shape[:2], 4)) if has_padding else out)
    return out


@kernel
def _copy_channels(rgb: UInt8Array, out: UInt8Array) -> None:
    """Copy (height, width, 3) to (height, width, 3 or 4). NumPy is several times slower if `out` has padding."""
    height, width, channel_count = out.shape
    for y in range(height):
        for x in range(width):
            out[y, x, 0] = rgb[y, x, 0]
            out[y, x, 1] = rgb[y, x, 1]
            out[y, x, 2] = rgb[y, x, 2]
            if channel_count == 4:
                out[y, x, 3] = 255


def _apply_without_lut(function: DirectColorFunction, rgb: UInt8Array, out: UInt8Array | None) -> UInt8Array:
    if out is None:
        return function(rgb)
    out[..., :3] = function(rgb)
    out[..., 3:] = 255
    return out

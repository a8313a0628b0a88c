"""The transform that separates stains: RGB to the optical density of each stain."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import Pixels
from wsinorm.engine.profile_resolver import load_stored_profile, resolve_fit_settings, resolve_profile
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.io.writers.layout import Channel, PixelFormat
from wsinorm.methods import create_density_function
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import AUTO_STAINS, NO_FIT_OPTIONS, FitOptions, FitSettings, is_auto_stains

#: At this batch size, the density function's temporary arrays stay in the CPU cache.
BATCH_PIXELS = 1 << 16
#: The optical density that viewers display at full brightness.
MAX_DISPLAY_DENSITY = 2.0


@dataclass(frozen=True, kw_only=True)
class Separator(Transform):
    """Maps RGB to one float32 channel of optical density per stain."""

    name = "separate"
    image_format = "zarr"
    fit_settings: FitSettings = field()

    @staticmethod
    def from_options(source: object = None, icc: bool = False, fit_options: FitOptions = NO_FIT_OPTIONS) -> Separator:
        """Create a separator. `source` is a Profile, a path or an array, or None to fit each slide."""
        if is_auto_stains(fit_options.stains):
            raise InvalidArgumentError(
                t"{Parameter('stains', AUTO_STAINS)} does not apply to separating, because a channel would hold "
                t"different stains for different inputs. Name the stains, such as {Parameter('stains', 'hdab')}."
            )
        stored_source = load_stored_profile(source, fit_options)
        settings = resolve_fit_settings(None, stored_source, fit_options)
        if settings.method == IDENTITY_METHOD:
            raise InvalidArgumentError(
                t"{Parameter('method', IDENTITY_METHOD)} estimates no stains, so it cannot separate them. "
                t"For the published stain vectors, pass {Parameter('method', 'ruifrok')}."
            )
        pixel_format = _create_pixel_format(settings.stain_names, settings.expected_stains)
        separator = Separator(fit_settings=settings, pixel_format=pixel_format)
        if source is None:
            return separator
        return separator.with_source(stored_source or resolve_profile(source, settings, icc))

    @override
    def with_source(self, source: Profile) -> Self:
        return replace(self, source=source, pixel_format=_create_pixel_format(source.stain_names, source.stains))

    def __call__(self, pixels: Pixels, out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
        """Return the optical densities of `pixels`, as natural logarithms, of shape (height, width, stains)."""
        rgb = pixels.composite_over(self.profile.white)
        compute_densities = create_density_function(self.profile)
        height, width = rgb.shape[:2]
        if out is None:
            out = np.empty((height, width, len(self.profile.stains)), np.float32)
        if not rgb.size:
            return out
        rows_per_batch = BATCH_PIXELS // width + 1
        for top in range(0, height, rows_per_batch):
            rows = slice(top, top + rows_per_batch)
            out[rows] = compute_densities(rgb[rows].reshape(-1, 3)).reshape(out[rows].shape)
        if pixels.alpha is not None:
            out[pixels.alpha == 0] = 0
        return out

    @override
    def apply(self, pixels: Pixels, region: Region, out: NDArray[Any]) -> None:
        self(pixels, out)


def _create_pixel_format(stain_names: tuple[str, ...], stains: Float64Array) -> PixelFormat:
    """Return a channel for each row of `stains`, (k, 3) optical densities, displayed in that stain's color."""
    colors = np.rint(255 * np.exp(-MAX_DISPLAY_DENSITY * stains.clip(0))).astype(np.uint8)
    channels = [Channel(name, color.tobytes().hex().upper()) for name, color in zip(stain_names, colors, strict=True)]
    return PixelFormat(tuple(channels), "float32", fill=0, top=MAX_DISPLAY_DENSITY)

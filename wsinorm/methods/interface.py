"""The functions that a method's module provides."""

from collections.abc import Callable
from typing import NamedTuple

from wsinorm.color.density import Float64Array
from wsinorm.color.lut_cache import ColorFunction
from wsinorm.methods.profile import Profile
from wsinorm.sampling.statistics import PixelStatistics


class Method(NamedTuple):
    """The implementation of a method whose specification is in `registry.METHODS`.

    Attributes
    ----------
    fit
        `fit(statistics, base)` returns `base.updated(stains=..., parameters=..., flags=..., diagnostics=...)`. `base`
        has the settings as `fitted_with`, the background color as `white` (255 if `compatible`), and the published or
        given stain vectors. It is never called for a blank slide or a rejected stain, but the tissue may be of a
        single color.
    create_color_function
        `create_color_function(source, reference)` receives two profiles of this method, with equally many stains,
        neither of them blank. A row's result must not depend on its batch: see `color.density.matmul_deterministic`.
    compute_gains
        `compute_gains(source, reference)` returns the factor (k,) on each stain's density, if the method has gains.
    get_stain_strengths
        `get_stain_strengths(profile)` returns each stain's optical density (k,), or 0 if it is absent. Only a method
        that has this function supports a control slide.
    """

    fit: Callable[[PixelStatistics, Profile], Profile]
    create_color_function: Callable[[Profile, Profile], ColorFunction]
    compute_gains: Callable[[Profile, Profile], Float64Array] | None = None
    get_stain_strengths: Callable[[Profile], Float64Array] | None = None

"""Lazy imports of the methods' implementations, so that a run imports only the method that it uses."""

from functools import cache, partial

from wsinorm.methods import counterstain, identity
from wsinorm.methods.interface import Method
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import OTHER_STAINS, FitSettings
from wsinorm.sampling.statistics import PixelStatistics


@cache
def load_method(name: str) -> Method:
    """Return the implementation of `name`, a key of `registry.METHODS`, with a `fit` that accepts every stain set.

    To map colors, call `select_method`.
    """
    if name == IDENTITY_METHOD:
        return identity.METHOD
    method = _import_method(name)
    return method._replace(fit=partial(_fit_stain_set, method))


def select_method(settings: FitSettings) -> Method:
    """Return the implementation that maps profiles with `settings`. Some stain sets have one for all methods."""
    if settings.stains == OTHER_STAINS and settings.method != IDENTITY_METHOD:
        return identity.BACKGROUND_METHOD
    if settings.preserves_signal:
        return counterstain.METHOD
    return load_method(settings.method)


def _fit_stain_set(method: Method, statistics: PixelStatistics, base: Profile) -> Profile:
    settings = base.fitted_with
    if settings.stains == OTHER_STAINS:
        return identity.BACKGROUND_METHOD.fit(statistics, base)
    if not settings.preserves_signal:
        return method.fit(statistics, base)
    # The method's stain vectors serve separation and augmentation.
    profile = method.fit(statistics, identity.blend_white_point(base))
    return counterstain.METHOD.fit(statistics, profile)


def _import_method(name: str) -> Method:
    match name:
        case "rfcc":
            from wsinorm.methods.rfcc_default import METHOD

            return METHOD
        case "rfcc-fixed":
            from wsinorm.methods.rfcc_default import FIXED_CLUSTERS_METHOD

            return FIXED_CLUSTERS_METHOD
        case "rfcc-paper":
            from wsinorm.methods.rfcc_paper import METHOD

            return METHOD
        case "rfcc-cosine":
            from wsinorm.methods.rfcc_paper import COSINE_METHOD

            return COSINE_METHOD
        case "rfcc-hard":
            from wsinorm.methods.rfcc_paper import HARD_METHOD

            return HARD_METHOD
        case "rfcc-fuzzy":
            from wsinorm.methods.rfcc_paper import FUZZY_METHOD

            return FUZZY_METHOD
        case "reinhard":
            from wsinorm.methods.baselines.reinhard import METHOD

            return METHOD
        case "macenko":
            from wsinorm.methods.baselines.macenko import METHOD

            return METHOD
        case "vahadane":
            from wsinorm.methods.baselines.vahadane import METHOD

            return METHOD
        case "khan":
            from wsinorm.methods.baselines.khan import METHOD

            return METHOD
        case "ruifrok":
            from wsinorm.methods.baselines.ruifrok import METHOD

            return METHOD
        case "mccann":
            from wsinorm.methods.baselines.mccann import METHOD

            return METHOD
        case "li-htn":
            from wsinorm.methods.baselines.li_htn import METHOD

            return METHOD
        case "li-em":
            from wsinorm.methods.baselines.li_em import METHOD

            return METHOD
    raise KeyError(name)

"""Stain normalization methods: pixel statistics to a Profile, and two Profiles to a color function.

`registry` declares each method, `interface` describes what its module implements, and `loaders` imports that module.
"""

from wsinorm.methods.fitting import fit_profile
from wsinorm.methods.identity import create_identity_profile
from wsinorm.methods.mapping import (
    check_profile_pair,
    compute_diagnostics,
    create_color_function,
    create_density_function,
)
from wsinorm.methods.references import (
    BUILTIN_REFERENCE_NAMES,
    apply_control,
    check_reference,
    get_builtin_reference,
    pool_profiles,
)
from wsinorm.methods.registry import DEFAULT_METHOD, METHODS

__all__ = [
    "BUILTIN_REFERENCE_NAMES",
    "DEFAULT_METHOD",
    "METHODS",
    "apply_control",
    "check_profile_pair",
    "check_reference",
    "compute_diagnostics",
    "create_color_function",
    "create_density_function",
    "create_identity_profile",
    "fit_profile",
    "get_builtin_reference",
    "pool_profiles",
]

"""A reference profile from the stain matrix and maximum densities that TIAToolbox or torchstain fitted."""

import numpy as np
from numpy.typing import ArrayLike

from wsinorm.color.density import normalize_rows
from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import MAX_DENSITIES, METHODS, get_method_spec
from wsinorm.methods.settings import Compatible, FitSettings, check_stain_vectors, parse_matrix


def create_external_reference(stain_matrix: ArrayLike | str, max_densities: ArrayLike | str, method: str) -> Profile:
    """Return a reference for `method` that reproduces another tool's normalization.

    The shape of `stain_matrix` selects the tool: (2, 3) is TIAToolbox, and (3, 2) is torchstain. `max_densities` has
    one optical density per stain. Both may be text, such as "0.65,0.70,0.29;0.07,0.99,0.11".
    """
    if "max_densities" not in get_method_spec(method).parameters:
        supported = [name for name, spec in METHODS.items() if "max_densities" in spec.parameters]
        raise InvalidArgumentError(
            t"{Parameter('method', method)} cannot use a reference that has only stains and maximum densities. "
            t"Choose from {', '.join(supported)}."
        )

    matrix = parse_matrix(stain_matrix)
    tool: Compatible
    if matrix.shape == (2, 3):
        tool = True
        stains = matrix
    elif matrix.shape == (3, 2):
        tool = "torchstain"
        stains = matrix.T
    else:
        raise InvalidArgumentError(
            f"the stain matrix has shape {matrix.shape}, which is not two stains of three numbers each. "
            "Give TIAToolbox's stain_matrix_target (2 x 3) or torchstain's HERef (3 x 2)."
        )
    check_stain_vectors(stains)
    unit_stains = normalize_rows(stains)
    if unit_stains[0, 0] < unit_stains[1, 0]:
        raise InvalidArgumentError(
            "the first stain absorbs less red than the second, as eosin does. Put hematoxylin first."
        )

    given_densities = parse_matrix(max_densities).ravel()
    densities_error = InvalidArgumentError(
        t"{Parameter('max_densities')} must be two positive densities, got {given_densities.tolist()}. "
        t"Give one per stain, such as 1.97 and 1.03."
    )
    if given_densities.shape != (2,):
        raise densities_error
    # A profile's stain vectors have length 1, so each density absorbs the length of its vector.
    densities = given_densities * np.linalg.norm(stains, axis=1)
    if not ((densities >= MAX_DENSITIES.minimum) & (densities <= MAX_DENSITIES.maximum)).all():
        raise densities_error

    return Profile(
        fitted_with=FitSettings(method, compatible=tool),
        stains=unit_stains,
        white=np.full(3, 255.0),
        parameters={"max_densities": densities, "tints": np.zeros((2, 3))},
    )

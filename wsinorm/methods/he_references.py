"""The built-in references of H&E: the colors of typical, well-stained slides of the Pathology Atlas (MIT).

scripts/training/he_references.py writes REFERENCES_PATH.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsinorm.color.density import Float64Array, normalize_rows, rgb_to_density
from wsinorm.methods.fitting import fit_profile
from wsinorm.methods.identity import TYPICAL_WHITE
from wsinorm.methods.phantom import Phantom, draw_phantom
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import FitSettings
from wsinorm.sampling.statistics import compute_image_statistics

REFERENCES_PATH = Path(__file__).with_suffix(".json")
#: The median density of hematoxylin and of eosin (columns) in the non-nuclear tissue and in the nuclei (rows) of a
#: phantom of strength 1.
_PHANTOM_DENSITIES = np.array([[0.336, 0.387], [1.157, 0.399]])


def create_he_reference(name: str, settings: FitSettings) -> Profile:
    """Return the built-in reference `name` for `settings`. A phantom in its colors gives each method's parameters."""
    anchors = np.array(json.loads(REFERENCES_PATH.read_bytes())["anchors"][name])
    statistics, masks = compute_image_statistics(_draw_phantom_with_anchors(anchors).image, settings.sampling_config)
    profile = replace(fit_profile(statistics, masks, replace(settings, survey="sample")), flags=())
    if "anchors" not in profile.parameters or settings.compatible:
        return profile
    return profile.updated(white=TYPICAL_WHITE, parameters={**profile.parameters, "anchors": anchors})


def _draw_phantom_with_anchors(anchors: Float64Array) -> Phantom:
    """Draw a phantom whose non-nuclear tissue and nuclei have the RGB colors `anchors` (2, 3)."""
    stains = np.linalg.solve(_PHANTOM_DENSITIES, rgb_to_density(anchors, TYPICAL_WHITE))
    return draw_phantom(
        320, normalize_rows(stains), TYPICAL_WHITE, np.linalg.norm(stains, axis=1), margin=0.04, overlap=1
    )

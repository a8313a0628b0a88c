"""The built-in references of `hdab` and `pas`: the average colors of such slides in the Pathology Atlas (MIT).

scripts/training/counterstain_references.py writes REFERENCES_PATH.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsinorm.color.density import normalize_rows
from wsinorm.methods.fitting import fit_profile
from wsinorm.methods.identity import TYPICAL_WHITE
from wsinorm.methods.phantom import draw_phantom
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import FitSettings
from wsinorm.sampling.statistics import compute_image_statistics

REFERENCES_PATH = Path(__file__).with_suffix(".json")
SIGNAL_REFERENCE_STAIN_SETS = ("hdab", "pas")
#: The typical optical density of each stain in a phantom of strength 1.
_PHANTOM_DENSITIES = (1.75, 0.65)


def create_signal_reference(settings: FitSettings, strength_factor: float) -> Profile:
    """Return the reference for `settings`, with the typical strengths multiplied by `strength_factor`.

    A phantom in the reference's colors supplies each method's own parameters, which `compatible` maps by.
    """
    stains = json.loads(REFERENCES_PATH.read_text(encoding="utf-8"))[settings.stain_set]["stains"]
    vectors = normalize_rows([stain["vector"] for stain in stains])
    strengths = strength_factor * np.array([stain["strength"] for stain in stains])
    phantom = draw_phantom(320, vectors, TYPICAL_WHITE, strengths / _PHANTOM_DENSITIES, margin=0.04)
    statistics, masks = compute_image_statistics(phantom.image, settings.sampling_config)
    profile = fit_profile(statistics, masks, replace(settings, survey="sample"))
    if not settings.preserves_signal:
        return profile
    parameters = {**profile.parameters, "strengths": strengths.round(4), "confidences": np.ones(len(stains))}
    return replace(profile, stains=vectors, white=TYPICAL_WHITE, parameters=parameters, flags=())

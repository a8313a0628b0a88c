"""Compute the built-in references of `hdab` and `pas` from the training slides of the Pathology Atlas.

Usage: python scripts/training/counterstain_references.py CACHE_DIRECTORY
"""

import json
import sys
from pathlib import Path

import numpy as np
from atlas import list_field_paths, load_catalog
from PIL import Image

import wsinorm
from wsinorm.color.density import normalize_rows
from wsinorm.methods.counterstain import MIN_PRESENT_CONFIDENCE
from wsinorm.methods.signal_references import REFERENCES_PATH

#: The stain set of each stain in the catalog.
STAIN_SETS = {"dab": "hdab", "pas": "pas"}
#: The fields at this downsample are fitted.
DOWNSAMPLE = 2


def fit_fields(cache_directory, slide):
    """Return the profile of the cached fields of `slide`."""
    paths = list_field_paths(cache_directory, slide, DOWNSAMPLE)
    fields = np.stack([np.asarray(Image.open(path)) for path in paths])
    return wsinorm.fit(fields, stains=STAIN_SETS[slide.stain])


def compute_geometric_mean(strengths):
    """Return the counterstain's strength, which minimizes the squared logarithms of the slides' gains."""
    return np.exp(np.mean(np.log(strengths)))


def compute_lower_quartile(strengths):
    """Return the signal's strength, to which controls are scaled. It is low because a gain saturates a signal."""
    return np.quantile(strengths, 0.25)


def average_stain(profiles, index, average_strengths):
    """Return the typical vector and strength of the stain at `index`, over the profiles in which it is present."""
    present = [profile for profile in profiles if profile.parameters["confidences"][index] >= MIN_PRESENT_CONFIDENCE]
    vector = normalize_rows(np.median([profile.stains[index] for profile in present], 0))
    strengths = [profile.parameters["strengths"][index] for profile in present]
    strength = average_strengths(strengths)
    return {"vector": vector.round(3).tolist(), "strength": round(float(strength), 3)}


def compute_counterstain_references(cache_directory):
    """Return the document of REFERENCES_PATH: for each stain set, the cached slides and each stain's averages."""
    cached_slides = [slide for slide in load_catalog() if (cache_directory / slide.name).exists()]
    document = {}
    for stain, stain_set in STAIN_SETS.items():
        slides = [slide for slide in cached_slides if slide.stain == stain]
        if not slides:
            raise FileNotFoundError(f"{cache_directory} has no training slide with the stain {stain}")
        profiles = [fit_fields(cache_directory, slide) for slide in slides]
        document[stain_set] = {
            "credit": "Pathology Atlas, Serdar Balci, MIT license",
            "slides": [slide.name for slide in slides],
            "stains": [
                average_stain(profiles, 0, compute_geometric_mean),
                average_stain(profiles, 1, compute_lower_quartile),
            ],
        }
    return document


def write_counterstain_references(cache_directory):
    """Replace REFERENCES_PATH with the references of the fields in `cache_directory`."""
    document = compute_counterstain_references(cache_directory)
    REFERENCES_PATH.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_counterstain_references(Path(sys.argv[1]))

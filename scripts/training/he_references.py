"""The built-in references of H&E, from the training slides. They depend on the default method's current weights."""

import json

import numpy as np
from atlas import list_field_paths
from dataset import read_image

import wsinorm
from wsinorm.color.lab import rgb_to_lab
from wsinorm.methods.he_references import REFERENCES_PATH
from wsinorm.methods.identity import TYPICAL_WHITE

#: The fields at this downsample are fitted.
DOWNSAMPLE = 2


def fit_balanced_anchors(cache_directory, slide):
    """Return the RGB anchors (2, 3) of an AtlasSlide on a background of TYPICAL_WHITE."""
    fields = np.stack([read_image(path) for path in list_field_paths(cache_directory, slide, DOWNSAMPLE)])
    profile = wsinorm.fit(fields, stains="he")
    return profile.parameters["anchors"] * TYPICAL_WHITE / profile.white


def write_he_references(cache_directory, slides):
    """Replace REFERENCES_PATH with the median anchors of all, the lightest and the darkest well-stained `slides`.

    A slide is well stained if its anchors differ more than the median slide's, which takes both stains.
    """
    anchors = np.array([fit_balanced_anchors(cache_directory, slide) for slide in slides])
    lab = rgb_to_lab(anchors.reshape(-1, 3).round().astype(np.uint8)).reshape(anchors.shape)
    contrasts = np.linalg.norm(lab[:, 0] - lab[:, 1], axis=1)
    is_well_stained = contrasts >= np.median(contrasts)
    by_lightness = anchors[is_well_stained][np.argsort(lab[is_well_stained, :, 0].sum(1))]
    darkest, _, lightest = np.array_split(by_lightness, 3)
    groups = {"default": by_lightness, "light": lightest, "dark": darkest}
    document = {
        "credit": "Pathology Atlas, Serdar Balci, MIT license",
        "slide_count": len(by_lightness),
        "anchors": {name: np.median(group, 0).round(1).tolist() for name, group in groups.items()},
    }
    REFERENCES_PATH.write_text(json.dumps(document) + "\n", encoding="utf-8")

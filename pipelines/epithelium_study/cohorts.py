"""Loading and splitting the study's images, and shifting their colors."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.interpolate import PchipInterpolator

from wsinorm.classify.tile import is_tissue
from wsinorm.classify.training import find_image_mask_pairs, read_class_masks
from wsinorm.color.density import rgb_to_density
from wsinorm.io.csv_io import read_table
from wsinorm.io.readers.registry import open_slide

MATCHED_QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9)
#: The quantile of redness at which each reference is selected.
REFERENCE_QUANTILES = {"middle": 0.5, "redder": 0.9, "bluer": 0.1}


@dataclass
class Case:
    """An image with its ground truth."""

    name: str
    #: The patient or the hospital.
    group: str
    #: Shape (height, width, 3).
    rgb: np.ndarray
    #: The mask (height, width) of the positive class.
    positive: np.ndarray
    image_path: str | None = None
    mask_path: str | None = None

    @cached_property
    def tissue(self):
        """The tissue mask of the original image, so that all experiments are scored on the same pixels."""
        return is_tissue(self.rgb)

    @cached_property
    def tissue_colors(self):
        """A sample (n, 3) of the tissue pixels."""
        return self.rgb[self.tissue][::16]


def load_gland_cases(directory):
    """Load the colon gland images, grouped by patient."""
    rows = read_table(directory / "patients.csv", ["image", "patient"])
    patients = {row["image"]: row["patient"] for row in rows}
    return _load_cases(directory, patients.__getitem__)


def load_lab_cases(directory):
    """Load the TCGA images, grouped by tissue source site, which is the second field of the barcode."""
    return _load_cases(directory, lambda name: name.split("-")[1])


def split_by_group(cases, step, offset=0):
    """Return the training cases and the test cases.

    The groups are sorted by descending image count, and every `step`-th from `offset` is held out for testing.
    """
    image_counts = Counter(case.group for case in cases)
    sorted_groups = sorted(image_counts, key=lambda group: (-image_counts[group], len(group), group))
    test_groups = sorted_groups[offset::step]
    training_cases = [case for case in cases if case.group not in test_groups]
    test_cases = [case for case in cases if case.group in test_groups]
    return training_cases, test_cases


def select_references(cases):
    """Select a case for each of `REFERENCE_QUANTILES`, among the half of `cases` nearest the median density."""
    densities = np.array([rgb_to_density(case.tissue_colors, 255).mean(axis=0) for case in cases])
    total_densities = densities.sum(axis=1)
    candidates = np.argsort(np.abs(total_densities - np.median(total_densities)))[: (len(cases) + 1) // 2]
    # A redder image absorbs less in the red channel.
    redness = -(densities[:, 0] / total_densities)
    order = candidates[np.argsort(redness[candidates])]
    return {name: cases[order[round(quantile * (len(order) - 1))]] for name, quantile in REFERENCE_QUANTILES.items()}


def shift_colors(cases, targets):
    """Map each image to the colors of the next target, in rotation, with a monotonic curve for each RGB channel.

    The curve matches the quantiles of the patient's tissue to the target's. It uses no stain model, and because it
    is fitted per patient, it preserves the differences between one patient's images.
    """
    images = []
    for index, case in enumerate(cases):
        patient_colors = np.concatenate([other.tissue_colors for other in cases if other.group == case.group])
        source_quantiles = np.quantile(patient_colors, MATCHED_QUANTILES, axis=0)
        target_quantiles = np.quantile(targets[index % len(targets)].tissue_colors, MATCHED_QUANTILES, axis=0)
        channels = []
        for channel in range(3):
            lut = _create_lut(source_quantiles[:, channel], target_quantiles[:, channel])
            channels.append(lut[case.rgb[..., channel]])
        images.append(np.dstack(channels))
    return images


def _load_cases(directory, get_group):
    cases = []
    for image_path, mask_path in find_image_mask_pairs(directory / "images", directory / "masks"):
        slide = open_slide(image_path)
        name = Path(image_path).stem
        rgb = slide.read(slide.size.region).rgb
        positive, _ = read_class_masks(mask_path, slide.size)
        cases.append(Case(name, get_group(name), rgb, positive, image_path, mask_path))
    return cases


def _create_lut(source_knots, target_knots):
    """Return a uint8 LUT (256,) that interpolates the knots, and maps 0 and 255 to themselves."""
    x, unique_indices = np.unique([0, *source_knots, 255], return_index=True)
    y = np.array([0, *target_knots, 255])[unique_indices]
    return np.rint(PchipInterpolator(x, y)(np.arange(256))).astype(np.uint8)

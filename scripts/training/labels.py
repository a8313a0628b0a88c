"""Rule-based labels of the atlas's H&E fields: nuclei by thresholding hematoxylin, and blood by its color.

The rules rely on a whole slide's stain vectors, and on the atlas's scanners. The networks learn from the labels under
simulated staining, where the rules would fail.
"""

from enum import IntEnum

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage.filters import threshold_otsu

from wsinorm.color.density import compute_density_table, compute_unmixing_matrix, normalize_rows

# Lengths are in pixels at half the finest resolution.
SMOOTHING_SIGMA = 1.5
#: Half of the mean concentration in a square of this size is subtracted, which discounts basophilic cytoplasm.
SURROUND_SIZE = 61
#: Gaps in a nucleus and specks are removed up to this size.
MORPHOLOGY_SIZE = 5
#: A field whose threshold is below this fraction of the slide's median has too few nuclei to determine it.
MIN_THRESHOLD_FRACTION = 0.6


class Label(IntEnum):
    """The class of a pixel."""

    BACKGROUND = 0
    NON_NUCLEAR = 1
    NUCLEUS = 2
    BLOOD = 3
    #: Possibly blood or pigment.
    UNKNOWN = 4


def compute_density(image, white):
    """Return the optical densities (..., 3) of a uint8 `image` (..., 3), limited to the range that is not noise."""
    return compute_density_table(white).clip(0, 2.8).astype(np.float32)[image, np.arange(3)]


def estimate_stains(density):
    """Return the unit vectors (2, 3) at the extreme hues of the optical densities (n, 3) of tissue without blood."""
    stained = normalize_rows(density[density.sum(1) > np.quantile(density.sum(1), 0.4)])
    by_red_fraction = stained[np.argsort(stained[:, 0] / stained[:, :2].sum(1))]
    tail = len(stained) // 25
    return normalize_rows([by_red_fraction[-tail:].mean(0), by_red_fraction[:tail].mean(0)])


def compute_redness(density):
    """Return blue minus red density, relative to green (...). It is higher in blood and pigment than in eosin."""
    return (density[..., 2] - density[..., 0]) / (density[..., 1] + 0.05)


def label_blood(density, eosin_redness):
    """Return the labels (height, width) of blood, tissue and background, given optical densities (height, width, 3)."""
    red, green, blue = density.transpose(2, 0, 1)
    is_pigment = (blue > 0.95 * green) & (green > 0.4) & (red > 0.3 * green)
    redness = compute_redness(density)
    # Where most of a slide is blood, `eosin_redness` is that of blood.
    is_deep_red = (redness > 0.28) & (blue > 0.68 * green) & (green > 1)
    is_cell = ((redness > max(eosin_redness + 0.12, 0.27)) & (green > 0.6) | is_deep_red) & ~is_pigment
    blood_fractions = ndimage.uniform_filter(is_cell.astype(np.float32), 5)
    labels = np.where(green > 0.1, Label.NON_NUCLEAR, Label.BACKGROUND).astype(np.uint8)
    labels[is_pigment | (blood_fractions > 0.1)] = Label.UNKNOWN
    labels[(blood_fractions > 0.3) & (red < 0.4 * green)] = Label.BLOOD
    return labels


def compute_nuclear_scores(density, stains):
    """Return scores (height, width) that are high in nuclei, and Otsu's threshold for them in the tissue."""
    hematoxylin = density @ compute_unmixing_matrix(stains)[:, 0].astype(np.float32)
    # Unmixing alone amplifies noise, and red density alone responds to dense eosin.
    concentration = np.minimum(hematoxylin * np.float32(stains[0, 0]), density[..., 0]) + density[..., 0] / 2
    concentration = ndimage.gaussian_filter(concentration, SMOOTHING_SIGMA, truncate=2.5)
    is_tissue = density[..., 1] > 0.15
    tissue_fractions = ndimage.uniform_filter(is_tissue.astype(np.float32), SURROUND_SIZE)
    surround = ndimage.uniform_filter(concentration * is_tissue, SURROUND_SIZE) / (tissue_fractions + 1e-3)
    scores = concentration - surround / 2
    return scores, threshold_otsu(scores[is_tissue]) if is_tissue.any() else 0


def label_fields(fields_by_downsample, white):
    """Label one slide's uint8 fields (height, width, 3). Nuclei are labeled only at the downsamples 1 and 2.

    Returns
    -------
    labeled_fields : dict
        By downsample, a list of arrays (height, width, 4) whose last channel is the Label.
    stains : (2, 3) ndarray
        The slide's hematoxylin and eosin.
    """
    fields = [(downsample, field) for downsample, group in fields_by_downsample.items() for field in group]
    reduced_fields = [np.array(Image.fromarray(field).reduce(2)) for _, field in fields]
    densities = [compute_density(field, white) for field in reduced_fields]
    sample = np.concatenate([density[::8, ::8].reshape(-1, 3) for density in densities])
    eosin_redness = np.quantile(compute_redness(sample[sample[:, 1] > 0.3]), 0.75)
    label_images = [label_blood(density, eosin_redness) for density in densities]
    is_tissue = np.concatenate([labels[::8, ::8].ravel() for labels in label_images]) == Label.NON_NUCLEAR
    stains = estimate_stains(sample[is_tissue])

    scores_by_index = {}
    for index, (downsample, field) in enumerate(fields):
        if downsample <= 2:
            density = densities[index] if downsample == 1 else compute_density(field, white)
            scores_by_index[index] = compute_nuclear_scores(density, stains)
    min_threshold = MIN_THRESHOLD_FRACTION * np.median([threshold for _, threshold in scores_by_index.values()])

    labeled_fields = {downsample: [] for downsample in fields_by_downsample}
    for index, (downsample, field) in enumerate(fields):
        labels = label_images[index].repeat(2, 0).repeat(2, 1)
        if index in scores_by_index:
            scores, threshold = scores_by_index[index]
            is_nucleus = ndimage.grey_closing(scores > max(threshold, min_threshold), MORPHOLOGY_SIZE)
            is_nucleus = ndimage.grey_opening(is_nucleus, MORPHOLOGY_SIZE)
            factor = 2 // downsample
            labels[is_nucleus.repeat(factor, 0).repeat(factor, 1) & (labels == Label.NON_NUCLEAR)] = Label.NUCLEUS
        labeled_fields[downsample].append(np.dstack([field, labels]))
    return labeled_fields, stains

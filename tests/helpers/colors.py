"""Image loading, and color differences from scikit-image, so that no test depends on wsinorm's own CIELAB."""

import numpy as np
from PIL import Image
from skimage.color import rgb2lab


def compute_delta_e(first_rgb, second_rgb):
    """Return the CIE76 difference (...) between two arrays of colors (..., 3)."""
    return np.linalg.norm(rgb2lab(first_rgb) - rgb2lab(second_rgb), axis=-1)


def compute_median_lab(rgb):
    """Return the median L, a and b (3,) of `rgb` (..., 3)."""
    return np.median(rgb2lab(rgb.reshape(-1, 3)), axis=0)


def load_rgb(path):
    return np.array(Image.open(path).convert("RGB"))


def load_edge_case(data_directory, name):
    """Return the image `name` from the data set of edge cases."""
    return load_rgb(data_directory / "hard" / f"{name}.jpg")

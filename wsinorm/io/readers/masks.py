"""Label masks: plain images whose values are classes."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from wsinorm.errors import InputError, UnsupportedInputError, prefix_errors


def read_mask(path: str) -> NDArray[np.int32]:
    """Return the labels of a mask image, shape (height, width).

    A label is the pixel's gray value, its palette index, or its color as 0xRRGGBB. A transparent pixel is 0.
    """
    with prefix_errors(path):
        try:
            values = _read_mask_values(path)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(
                f"the mask cannot be read ({error}). Save it as a PNG, at a smaller size if necessary."
            ) from error
        if values.dtype.kind == "f":
            is_integer = np.isfinite(values) & (values == np.rint(values))
            if not is_integer.all():
                raise UnsupportedInputError(
                    "the mask contains values that are not whole numbers. Give each class one integer."
                )
    if values.ndim == 2:
        return values.astype(np.int32)
    red, green, blue, alpha = values.astype(np.int32).transpose(2, 0, 1)
    is_gray = (red == green) & (green == blue)
    labels = np.where(is_gray, red, red << 16 | green << 8 | blue)
    labels[alpha == 0] = 0
    return labels


def _read_mask_values(path: str) -> NDArray[np.generic]:
    """Return gray values or palette indices, shape (height, width), or else RGBA, shape (height, width, 4)."""
    with Image.open(path) as image:
        if image.format == "JPEG" or image.info.get("compression") in ("jpeg", "tiff_jpeg"):
            raise UnsupportedInputError("JPEG compression alters a mask's values. Save it from its source as a PNG.")
        ImageOps.exif_transpose(image, in_place=True)
        has_scalar_labels = _has_class_indices(image) if image.mode == "P" else len(image.getbands()) == 1
        return np.asarray(image if has_scalar_labels else image.convert("RGBA"))


def _has_class_indices(image: Image.Image) -> bool:
    """Return whether the classes of a palette image are its indices, as opposed to its colors.

    Labeling tools number their classes from a background of 0. A PNG optimizer numbers colors in any order.
    """
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    pixel_counts = image.histogram()[: len(palette)]
    used_colors = palette[np.flatnonzero(pixel_counts)]
    if len(used_colors) == 0 or len(np.unique(used_colors, axis=0)) < len(used_colors):
        return True
    is_grayscale = (palette == palette[:, :1]).all()
    uses_black = not used_colors.any(axis=1).all()
    has_black_at_other_index = uses_black and palette[0].any()
    return not (is_grayscale or has_black_at_other_index)

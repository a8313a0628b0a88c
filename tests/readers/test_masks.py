"""Label masks as labeling tools and image editors save them."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from wsinorm.errors import UnsupportedInputError
from wsinorm.io.readers.masks import read_mask


@pytest.mark.parametrize(
    ("palette", "expected"),
    [
        ([0, 0, 0, 200, 0, 0], [0, 1]),
        ([255, 255, 255, 200, 0, 0], [0, 1]),  # A labeling tool's white background.
        ([0, 0, 0, 0, 0, 0], [0, 1]),
        ([255, 255, 255, 0, 0, 0], [255, 0]),  # Black and white, numbered by an optimizer.
        ([255, 0, 0, 0, 0, 0], [0xFF0000, 0]),
    ],
)
def test_palette_never_swaps_background_and_label(tmp_path, palette, expected):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette(palette)
    image.save(tmp_path / "mask.png")
    assert read_mask(str(tmp_path / "mask.png")).tolist() == [expected]


def test_exif_orientation_is_applied_to_mask(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3  # A rotation by 180 degrees.
    Image.fromarray(np.array([[1, 0], [0, 0]], np.uint8)).save(tmp_path / "mask.png", exif=exif)
    assert read_mask(str(tmp_path / "mask.png")).tolist() == [[0, 0], [0, 1]]


def test_transparent_pixels_are_unlabeled(tmp_path):
    Image.fromarray(np.array([[[255, 255, 255, 0], [7, 7, 7, 255]]], np.uint8)).save(tmp_path / "mask.png")
    assert read_mask(str(tmp_path / "mask.png")).tolist() == [[0, 7]]


@pytest.mark.parametrize(
    ("value", "options", "expected_message"),
    [(np.float32(0.5), {}, "whole"), (np.float32("nan"), {}, "whole"), (np.uint8(1), {"compression": "jpeg"}, "JPEG")],
)
def test_non_integer_or_lossy_mask_is_rejected(tmp_path, value, options, expected_message):
    Image.fromarray(np.full((16, 16), value)).save(tmp_path / "mask.tif", **options)
    with pytest.raises(UnsupportedInputError, match=expected_message):
        read_mask(str(tmp_path / "mask.tif"))

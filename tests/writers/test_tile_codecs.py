import io

import numpy as np
import pytest
from PIL import Image

from wsinorm.io.writers.tile_codecs import FlatJpegCodec


def encode_with_pillow(tile):
    file = io.BytesIO()
    Image.fromarray(tile).save(file, "JPEG", qtables=[[5] + [10] * 63], subsampling=0, streamtype=2)
    return file.getvalue()


@pytest.mark.parametrize(
    ("tile_size", "row_count", "column_count"), [(16, 256, 2), (240, 4, 4), (256, 1, 3), (64, 9, 1), (2096, 1, 1)]
)
def test_tiles_encoded_by_column_equal_tiles_encoded_separately(tile_size, row_count, column_count):
    shape = (tile_size * row_count, tile_size * column_count + 16, 4)
    window = np.random.default_rng(tile_size).integers(0, 256, shape, np.uint8)[:, 16:]
    tiles = [tile for row in np.vsplit(window[..., :3], row_count) for tile in np.hsplit(row, column_count)]
    assert FlatJpegCodec(10).encode(window, tile_size) == [encode_with_pillow(tile) for tile in tiles]

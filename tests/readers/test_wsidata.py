"""The OME-Zarr reader that `wsinorm.wsidata` registers."""

import numpy as np
import pytest
from helpers.slides import create_tissue_image, write_slide

import wsinorm

wsidata = pytest.importorskip("wsidata")
pytestmark = pytest.mark.adapter


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.zarr"])
def test_wsidata_opens_ome_zarr(tmp_path, name):
    from wsinorm.wsidata import Reader

    wsinorm.normalize_slide(write_slide(tmp_path / "source.tiff", create_tissue_image()), tmp_path / name)
    slide = wsidata.open_wsi(tmp_path / name, store=None)
    assert isinstance(slide.reader, Reader)
    assert np.array_equal(slide.read_region(0, 0, 700, 500), wsinorm.normalize(create_tissue_image()))

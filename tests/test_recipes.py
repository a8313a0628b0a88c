"""The code in docs/recipes.md, as it stands there."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers.slides import create_tissue_image, read_output_levels, write_slide
from PIL import Image

import wsinorm

TEXT = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## ([^\n]*)\n\n```python\n(.*?)^```", TEXT, re.MULTILINE | re.DOTALL))


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The normalized slide, from a folder that is set up as the page says."""
    monkeypatch.chdir(tmp_path)
    aperio = "Aperio Image Library\n|AppMag = 20|MPP = 0.5"
    write_slide("slide.svs", create_tissue_image(1100, 800), description=aperio)
    write_slide("reference.svs", create_tissue_image(strength=1.3, background=(245, 245, 245)), description=aperio)
    wsinorm.normalize_slide("slide.svs", "expected.zarr", reference="reference.svs")
    return read_output_levels("expected.zarr")[0]


def run_recipe(title):
    Path("recipe.py").write_text(RECIPES[title])
    return runpy.run_path("recipe.py")


def test_every_code_block_has_a_test():
    assert TEXT.count("```python") == len(RECIPES) == 4


def test_patches(expected):
    run_recipe("Tissue patches, with no copy on disk")
    files = list(Path("patches").iterdir())
    assert len(files) >= 4
    for file in files:
        x, y = map(int, file.stem.split("-"))
        assert np.array_equal(Image.open(file), expected[y : y + 256, x : x + 256])


def test_saved_profiles(expected):
    region = run_recipe("Fit once, and open quickly ever after")["region"]
    assert np.array_equal(region.convert("RGB"), expected[200:712, 300:812])


def test_openslide_client(expected):
    names = run_recipe("An SVS for any OpenSlide client")
    assert names["mpp"] == pytest.approx(0.5)
    assert np.abs(np.asarray(names["tile"], float) - expected[256:512, 256:512]).mean() < 6


def test_dask_array(expected):
    names = run_recipe("A Dask array")
    assert names["mean_color"] == pytest.approx(expected.mean((0, 1)))
    assert np.array_equal(names["stored"].compute().transpose(1, 2, 0), expected)

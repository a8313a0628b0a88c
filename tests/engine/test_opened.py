import multiprocessing
import pickle

import numpy as np
import openslide
import pytest
from helpers.slides import compute_expected_downsample, create_tissue_image, read_output_levels, write_slide
from openslide.deepzoom import DeepZoomGenerator

import wsinorm


@pytest.fixture
def path(tmp_path):
    image = np.full((1024, 1536, 3), (238, 234, 228), np.uint8)
    image[:512, 512:1280] = create_tissue_image(768, 512, margin=0)
    return write_slide(tmp_path / "a.tiff", image, compression="jpeg", levels=2)


def test_level_0_equals_written_output(path, tmp_path):
    wsinorm.normalize_slide(path, tmp_path / "a.zarr", "dark")
    written = read_output_levels(tmp_path / "a.zarr")[0]
    with wsinorm.open(path, "dark") as slide:
        region = slide.read_region((1400, -20), 0, (300, 200))
        assert region.mode == "RGBA"
        expected = np.pad(written[:180, 1400:], ((20, 0), (0, 164), (0, 0)), constant_values=255)
        assert np.array_equal(region.convert("RGB"), expected)
        assert np.array_equal(slide.read_array((555, 77), 0, (256, 256)), written[77:333, 555:811])
        assert np.array_equal(slide.to_dask(chunk_size=500).compute(), written)
    with pytest.raises(wsinorm.WsinormError, match="closed"):
        slide.read_region((0, 0), 0, (1, 1))


def test_geometry_matches_openslide_and_levels_are_normalized(path):
    slide, source_slide = wsinorm.open(path), openslide.OpenSlide(path)
    for name in ("dimensions", "level_count", "level_dimensions", "level_downsamples"):
        assert getattr(slide, name) == getattr(source_slide, name)
    assert slide.properties["openslide.mpp-x"] == "0.5"
    for downsample in (0.5, 1, 3.9, 4, 100):
        assert slide.get_best_level_for_downsample(downsample) == source_slide.get_best_level_for_downsample(downsample)
    expected = wsinorm.normalize(source_slide.read_region((514, 30), 1, (100, 80)), source=slide.profile)
    assert np.array_equal(slide.read_array((514, 30), 1, (100, 80)), expected)
    assert np.array_equal(slide.to_dask(1).compute(), slide.read_array((0, 0), 1, (384, 256)))
    assert slide.get_thumbnail((150, 150)).size == source_slide.get_thumbnail((150, 150)).size
    assert slide.read_region((0, 0), 0, (0, 0)).size == (0, 0)


def test_deep_zoom_serves_normalized_tiles(path):
    slide = wsinorm.open(path)
    zoom = DeepZoomGenerator(slide, 256, 0)
    assert np.array_equal(zoom.get_tile(zoom.level_count - 1, (2, 1)), slide.read_array((512, 256), 0, (256, 256)))
    assert zoom.get_tile(5, (0, 0)).size == zoom.level_dimensions[5]


def read_two_levels(slide):
    return [slide.read_array((600, 100), level, (64, 64)) for level in (0, 1)]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_used_slide_can_be_read_in_a_subprocess(path, start_method):
    slide = wsinorm.open(path)
    expected = read_two_levels(slide)
    assert pickle.loads(pickle.dumps(slide)).profile == slide.profile
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        assert np.array_equal(pool.apply_async(read_two_levels, [slide]).get(120), expected)


def test_patches_cover_tissue_and_skip_background(path):
    slide = wsinorm.open(path)
    patches = list(slide.patches(256))
    assert [(x, y) for x, y, _ in patches] == [(x, y) for y in (0, 256) for x in (512, 768, 1024)]
    assert all(np.array_equal(rgb, slide.read_array((x, y), 0, (256, 256))) for x, y, rgb in patches)
    assert len(list(slide.patches(256, stride=128, min_tissue=0))) == 11 * 7


def test_patches_at_another_resolution_keep_level_0_coordinates(path):
    slide = wsinorm.open(path)
    patches = list(slide.patches(128, mpp=1.0))
    assert [patch[:2] for patch in patches] == [patch[:2] for patch in slide.patches(256)]
    stored = np.asarray(openslide.OpenSlide(path).read_region(patches[4][:2], 0, (256, 256)).convert("RGB"))
    assert np.array_equal(patches[4].rgb, wsinorm.normalize(compute_expected_downsample(stored), source=slide.profile))

import numpy as np
import pytest
from helpers.slides import create_tissue_image, write_slide

import wsinorm
from wsinorm import WsinormError

pytest.importorskip("torch")
h5py = pytest.importorskip("h5py")
from wsinorm.torch import Patches  # noqa: E402

CLAM_ATTRIBUTES = {
    "patch_size": 32,
    "patch_level": 1,
    "downsample": (4.0, 4.0),
    "level_dim": (192, 128),
    "downsampled_level_dim": (192, 128),
    "name": "a",
    "save_path": "patches",
}
TRIDENT_ATTRIBUTES = {
    "patch_size": 32,
    "patch_size_level0": 64,
    "level0_magnification": 40,
    "target_magnification": 20,
    "overlap": 0,
    "name": "a",
    "savetodir": "patches",
    "level0_width": 768,
    "level0_height": 512,
}
STAMP_ATTRIBUTES = {"unit": "um", "tile_size_um": 16.0, "tile_size_px": 32, "stamp_version": "2.1.0"}


@pytest.fixture(scope="module")
def slide_path(tmp_path_factory):
    return write_slide(tmp_path_factory.mktemp("slide") / "a.tiff", create_tissue_image(768, 512), levels=2, mpp=0.25)


@pytest.fixture
def load_patches(slide_path, tmp_path):
    def load(corner, attributes=None, root=None, bag=None, **options):
        path = tmp_path / "a.h5"
        with h5py.File(path, "w") as file:
            file.attrs.update(root or {})
            file.create_dataset("coords", data=[corner]).attrs.update(attributes or {})
            if bag:
                file.create_dataset("imgs", (1, 32, 32, 3), np.uint8).attrs.update(bag)
        return Patches([slide_path], coords=[path], **options)

    return load


def omit_keys(attributes, *names):
    return {name: value for name, value in attributes.items() if name not in names}


def assert_patch(patches, slide_path, level=0, size=32, mpp=None):
    """Assert that the only patch is the region at level-0 (256, 128)."""
    expected = wsinorm.open(slide_path).read_array((256, 128), level, (size, size), mpp)
    assert expected.std() > 10
    assert patches[0]["xy"].tolist() == [256, 128]
    assert np.array_equal(patches[0]["image"].permute(1, 2, 0), expected)


def test_clam_corners_are_level0_pixels(load_patches, slide_path):
    assert_patch(load_patches((256, 128), CLAM_ATTRIBUTES), slide_path, level=1)


def test_clam_bag_corners_are_patch_level_pixels(load_patches, slide_path):
    assert_patch(load_patches((64, 32), bag=omit_keys(CLAM_ATTRIBUTES, "patch_size")), slide_path, level=1)


def test_clam_bag_with_custom_downsample(load_patches, slide_path):
    bag = {"patch_level": 0, "downsample": (1.0, 1.0), "level_dim": (768, 512), "downsampled_level_dim": (384, 256)}
    assert_patch(load_patches((128, 64), bag=bag), slide_path, mpp=0.5)


def test_clam_bag_truncates_downsample_to_an_integer(load_patches):
    assert load_patches((64, 32), bag={"patch_level": 1, "downsample": (3.999, 4.001)})[0]["xy"].tolist() == [192, 128]


@pytest.mark.parametrize("omitted", [(), ("patch_size_level0", "level0_width", "level0_height")])
def test_trident_scale(load_patches, slide_path, omitted):
    assert_patch(load_patches((256, 128), omit_keys(TRIDENT_ATTRIBUTES, *omitted)), slide_path, mpp=0.5)


@pytest.mark.parametrize(
    ("root", "options", "size", "mpp"),
    [
        (STAMP_ATTRIBUTES, {}, 32, 0.5),
        (STAMP_ATTRIBUTES, {"size": 16}, 16, 1.0),
        (STAMP_ATTRIBUTES | {"unit": np.bytes_(b"um")}, {"mpp": 0.5}, 32, 0.5),
        ({"unit": "um", "tile_size": 16.0}, {"mpp": 0.5}, 32, 0.5),
    ],
)
def test_stamp_corners_are_micrometers(load_patches, slide_path, root, options, size, mpp):
    assert_patch(load_patches((64.0, 32.0), root=root, **options), slide_path, size=size, mpp=mpp)


def test_stamp_file_requires_pixel_size(tmp_path):
    slide_path = write_slide(tmp_path / "a.tiff", create_tissue_image(), mpp=None)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["coords"] = [[64.1, 32.0]]
        file.attrs.update(STAMP_ATTRIBUTES)
    with pytest.raises(WsinormError, match="Pass source_mpp"):
        Patches([slide_path], coords=[tmp_path / "a.h5"])
    assert Patches([slide_path], coords=[tmp_path / "a.h5"], source_mpp=0.5)[0]["xy"].tolist() == [128, 64]


@pytest.mark.parametrize(
    "contents",
    [
        {"attributes": TRIDENT_ATTRIBUTES | {"level0_width": 769}},
        {"attributes": TRIDENT_ATTRIBUTES | {"level0_height": 400}},
        {"attributes": {"patch_size": 32, "level0_magnification": 20, "target_magnification": 20}},
        {"attributes": CLAM_ATTRIBUTES | {"level_dim": (768, 512)}},
        {"attributes": CLAM_ATTRIBUTES | {"downsample": (2.0, 2.0)}},
        {"attributes": CLAM_ATTRIBUTES | {"patch_level": 2}},
        {"bag": {"patch_level": 1, "level_dim": (200, 128)}},
    ],
)
def test_file_of_another_slide_is_rejected(load_patches, contents):
    with pytest.raises(WsinormError, match="same order"):
        load_patches((8, 8), **contents)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({}, "no unit or patch_size"),
        ({"attributes": {"patch_size": 32}}, "no patch_level"),
        ({"attributes": CLAM_ATTRIBUTES | {"unit": "mm"}}, "got 'mm'"),
        ({"attributes": CLAM_ATTRIBUTES | {"custom_downsample": 2}}, "custom_downsample=2"),
        ({"attributes": CLAM_ATTRIBUTES | {"mpp": 0.5}}, "mpp=0.5"),
        ({"attributes": CLAM_ATTRIBUTES | {"patch_size": "None"}}, "patch_size must be one number"),
        ({"attributes": CLAM_ATTRIBUTES, "root": {"patch_level": 0}}, "patch_level twice"),
        ({"attributes": CLAM_ATTRIBUTES, "bag": {"patch_level": 1}}, "patch_size=32"),
        ({"attributes": TRIDENT_ATTRIBUTES | {"target_magnification": 10}}, "disagree"),
        ({"attributes": TRIDENT_ATTRIBUTES | {"patch_level": 1}}, "disagree"),
        ({"root": {"unit": "um"}}, "tile_size_um"),
        ({"root": STAMP_ATTRIBUTES | {"unit": "px"}}, "tile_size_px=32"),
    ],
)
def test_ambiguous_file_is_rejected_with_remedy(load_patches, contents, message):
    with pytest.raises(WsinormError, match=f"{message}.*as an array"):
        load_patches((8, 8), **contents)


@pytest.mark.parametrize("option", [{"stride": 64}, {"min_tissue": 0.5}])
def test_tiling_option_requires_a_slide_without_coords(slide_path, option):
    with pytest.raises(WsinormError, match="applies only to slides without coords"):
        Patches([slide_path], 128, coords=[[(0, 0)]], **option)
    mixed = Patches([slide_path] * 2, 128, coords=[[(0, 0)], None], **option)
    assert mixed.counts == [1, len(Patches([slide_path], 128, **option))]

"""The `Patches` dataset."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers.slides import create_tissue_image, read_output_levels, write_slide

import wsinorm
from wsinorm import InputError, InvalidArgumentError, WsinormError, WsinormWarning

torch = pytest.importorskip("torch")
h5py = pytest.importorskip("h5py")
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402

from wsinorm.torch import Patches  # noqa: E402

SLIDE_MPPS = (0.25, 0.5, 0.75)
SLIDE_STAINING = ({"strength": 0.6}, {"strength": 1.2}, {"background": (225, 230, 235)})


@pytest.fixture
def slides(tmp_path):
    paths = []
    for index, (mpp, staining) in enumerate(zip(SLIDE_MPPS, SLIDE_STAINING, strict=True)):
        image = create_tissue_image(768, 512, index, **staining)
        paths.append(write_slide(tmp_path / f"{index}.svs", image, compression="jpeg", levels=2, mpp=mpp))
    return paths


def get_rgb(item):
    return item["image"].permute(1, 2, 0).numpy()


def get_patch_key(item):
    return (item["slide"], *item["xy"].tolist())


def write_coordinate_file(path, **attributes):
    with h5py.File(path, "w") as file:
        file.create_dataset("coords", data=[[128, 64], [256, 256]]).attrs.update(attributes)
    return path


@pytest.mark.parametrize("mpp", [None, 0.5])
def test_patch_equals_the_same_region_of_the_written_output(slides, tmp_path, mpp):
    dataset = Patches(slides, 64, mpp, "dark")
    outcomes = wsinorm.normalize_cohort(slides, tmp_path / "out", "dark", mpp=mpp)
    outputs = [read_output_levels(outcome.output)[0] for outcome in outcomes]
    assert min(dataset.counts) > 4
    for item in dataset:
        scale = SLIDE_MPPS[item["slide"]] / mpp if mpp else 1
        x, y = (item["xy"] * scale).numpy().round().astype(int)
        assert np.array_equal(get_rgb(item), outputs[item["slide"]][y : y + 64, x : x + 64])
    with wsinorm.open(slides[2], "dark") as slide:
        last_item = dataset[-1]
        assert np.array_equal(get_rgb(last_item), slide.read_array(last_item["xy"], 0, (64, 64), mpp))
        assert len(list(slide.patches(64, mpp))) == dataset.counts[2]


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_distributed_ranks_with_persistent_workers_load_each_patch_once_per_epoch(slides, start_method):
    dataset = Patches(slides, 128, coords=[[(0, 0), (300, 200)], [(-20, 450)], np.array([[64.0, 64.0]])])
    expected_images = {get_patch_key(item): item["image"] for item in dataset}
    sampler = DistributedSampler(dataset, num_replicas=2, rank=0)
    loader = DataLoader(
        dataset, None, sampler=sampler, num_workers=1, persistent_workers=True, multiprocessing_context=start_method
    )
    for epoch in range(2):
        sampler.set_epoch(epoch)
        items = []
        for rank in range(2):
            sampler.rank = rank
            items.extend(loader)
        assert sorted(get_patch_key(item) for item in items) == sorted(expected_images)
        for item in items:
            assert torch.equal(item["image"], expected_images[get_patch_key(item)])


def test_clam_and_trident_files_determine_size_and_scale(slides, tmp_path):
    slide = wsinorm.open(slides[0])
    clam_path = write_coordinate_file(tmp_path / "clam.h5", patch_size=48, patch_level=1, level_dim=(192, 128))
    clam_item = Patches(slides[:1], coords=[clam_path])[0]
    assert np.array_equal(get_rgb(clam_item), slide.read_array((128, 64), 1, (48, 48)))

    trident_path = write_coordinate_file(
        tmp_path / "trident.h5", patch_size=48, patch_size_level0=96, target_magnification=20
    )
    trident_item = Patches(slides[:1], coords=[trident_path])[1]
    assert np.array_equal(get_rgb(trident_item), slide.read_array((256, 256), 0, (48, 48), 0.5))
    resized_item = Patches(slides[:1], 24, coords=[trident_path])[1]
    assert np.array_equal(get_rgb(resized_item), slide.read_array((256, 256), 0, (24, 24), 1.0))

    mismatched_path = write_coordinate_file(tmp_path / "other.h5", patch_size=48, patch_level=1, level_dim=(384, 256))
    for coords, mpp, message in (
        (trident_path, 1.0, "Omit mpp"),
        (mismatched_path, None, "was made for"),
        (slides[1], None, "not an HDF5 file"),
        ([(5000, 0)], None, "outside the slide"),
        ([(0.5, 0)], None, "integer x and y"),
    ):
        with pytest.raises(WsinormError, match=message):
            Patches(slides[:1], mpp=mpp, coords=[coords])


def test_sources_and_transform_apply_after_pickling(slides, tmp_path):
    profile_path = tmp_path / "other.json"
    wsinorm.fit(slides[1], "macenko").save(profile_path)
    dataset = Patches(slides[:2], 64, sources=[profile_path, None], transform=torch.bitwise_not)
    dataset = pickle.loads(pickle.dumps(dataset))
    expected = wsinorm.open(slides[0], source=profile_path).read_array(dataset[0]["xy"], 0, (64, 64))
    assert np.array_equal(get_rgb(dataset[0]), ~expected)
    assert dataset.profiles[0] == dataset.profiles[1]
    with pytest.raises(InvalidArgumentError, match="an entry for each of the 3 slides"):
        Patches(slides, sources=[profile_path])


def test_one_error_lists_all_unusable_slides(slides, tmp_path):
    damaged_path = tmp_path / "damaged.svs"
    damaged_path.write_text("truncated")
    unscaled_path = write_slide(tmp_path / "unscaled.tiff", create_tissue_image(), mpp=None)
    paths = [slides[0], damaged_path, unscaled_path, tmp_path / "missing.svs"]
    with pytest.raises(InputError, match=r"(?s)3 of 4 slides.*damaged\.svs.*unscaled\.tiff.*source_mpp.*missing\.svs"):
        Patches(paths, mpp=0.5, sources=[wsinorm.fit(create_tissue_image())] * 4)


def test_blank_slide_is_skipped_with_warning(slides, tmp_path):
    blank_path = write_slide(tmp_path / "blank.svs", np.full((512, 512, 3), 235, np.uint8))
    with pytest.warns(WsinormWarning, match=r"have no patches: .*blank\.svs"):
        assert Patches([blank_path, slides[0]])[0]["slide"] == 1


@pytest.mark.slow
def test_slide_count_may_exceed_the_open_file_limit(slides, tmp_path):
    for index in range(400):
        os.link(slides[0], tmp_path / f"copy{index}.svs")
    script = """
import resource
import wsinorm.torch

resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
paths = [f"copy{index}.svs" for index in range(400)]
dataset = wsinorm.torch.Patches(paths, 32, coords=[[(300, 300)]] * 400, sources=[wsinorm.fit("0.svs")] * 400)
assert len({item["image"].sum().item() for item in dataset}) == 1
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

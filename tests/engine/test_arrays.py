import dask
import dask.array
import numpy as np
import pytest
from distributed import Client
from helpers.slides import create_tissue_image, write_slide
from PIL import Image

import wsinorm
from wsinorm import WsinormError


@pytest.mark.parametrize(
    "convert",
    [
        lambda rgb: rgb / 255,
        lambda rgb: rgb.astype(np.float32),
        lambda rgb: rgb.astype(np.int64),
        lambda rgb: rgb.astype(np.uint16) * 257,
        lambda rgb: np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)]),
        lambda rgb: np.asfortranarray(rgb),
        Image.fromarray,
    ],
)
def test_unambiguous_array_is_converted(convert):
    assert np.array_equal(wsinorm.normalize(convert(create_tissue_image())), wsinorm.normalize(create_tissue_image()))


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda rgb: rgb[..., 0], "not in color"),
        (lambda rgb: rgb.transpose(2, 0, 1), "channels first"),
        (lambda rgb: rgb.transpose(2, 0, 1)[None].repeat(2, 0), "channels first"),
        (lambda rgb: rgb.astype(np.uint16) * 16, "scale is unclear"),
        (lambda rgb: rgb / 128 - 1, "scale is unclear"),
        (lambda rgb: np.where(rgb > 200, np.nan, rgb), "scale is unclear"),
        (lambda rgb: rgb > 100, "no colors"),
        (lambda rgb: rgb[:0], "no pixels"),
        (lambda rgb: rgb.reshape(2, -1, *rgb.shape[1:]), "one slide or from many"),
        (lambda rgb: "slide.svs", "normalize_slide"),
    ],
)
def test_ambiguous_array_is_rejected(convert, message):
    with pytest.raises(WsinormError, match=message):
        wsinorm.normalize(convert(create_tissue_image()))


def test_transparent_pixels_are_white_and_excluded_from_fit():
    rgba = np.dstack([create_tissue_image(), np.full((500, 700), 255, np.uint8)])
    rgba[:, 400:] = 0
    assert wsinorm.fit(rgba).stains == pytest.approx(wsinorm.fit(create_tissue_image()[:, :400]).stains, abs=0.005)
    assert (wsinorm.normalize(rgba)[:, 400:] == 255).all()
    assert (wsinorm.separate(rgba)[:, 400:] == 0).all()


def test_translucent_pixels_are_composited_over_background():
    profile = wsinorm.fit(create_tissue_image())
    half = np.array([[[100, 40, 120, 51]]], np.uint8)
    expected = np.rint(0.2 * half[..., :3] + 0.8 * profile.white).astype(np.uint8)
    assert np.array_equal(wsinorm.normalize(half, source=profile), wsinorm.normalize(expected, source=profile))


@pytest.mark.parametrize("shape", [(3,), (50, 3), (2, 5, 5, 3), (2, 1, 5, 5, 3), (0, 4, 3)])
def test_leading_axes_are_preserved_with_known_source(shape):
    profile, count = wsinorm.fit(create_tissue_image()), int(np.prod(shape[:-1]))
    output = wsinorm.normalize(create_tissue_image()[250, 300 : 300 + count].reshape(shape), source=profile)
    assert np.array_equal(output, wsinorm.normalize(create_tissue_image())[250, 300 : 300 + count].reshape(shape))


def test_batch_can_be_its_own_source():
    batch = create_tissue_image(512, 512).reshape(4, 128, 4, 128, 3).swapaxes(1, 2).reshape(16, 128, 128, 3)
    whole = (
        wsinorm.normalize(create_tissue_image(512, 512)).reshape(4, 128, 4, 128, 3).swapaxes(1, 2).reshape(batch.shape)
    )
    assert np.abs(wsinorm.normalize(batch, source=batch).astype(int) - whole).mean() < 1


def test_reference_may_be_an_array_a_file_or_a_profile(tmp_path):
    reference = create_tissue_image(seed=2, strength=1.2)
    Image.fromarray(reference).save(tmp_path / "ref.png")
    wsinorm.fit(reference).save(tmp_path / "ref.json")
    expected = wsinorm.normalize(create_tissue_image(), reference)
    assert not np.array_equal(expected, wsinorm.normalize(create_tissue_image()))
    for variant in (tmp_path / "ref.png", str(tmp_path / "ref.json"), write_slide(tmp_path / "ref.tiff", reference)):
        assert np.array_equal(wsinorm.normalize(create_tissue_image(), variant), expected)


def test_changed_reference_file_is_fitted_again(tmp_path):
    for strength in (0.7, 1.3):
        Image.fromarray(create_tissue_image(strength=strength)).save(tmp_path / "ref.png")
        assert wsinorm.fit(tmp_path / "ref.png") == wsinorm.fit(create_tissue_image(strength=strength))


def test_method_defaults_to_reference_method():
    reference = wsinorm.fit(create_tissue_image(seed=2), "macenko")
    expected = wsinorm.normalize(create_tissue_image(), reference, wsinorm.fit(create_tissue_image(), "macenko"))
    assert np.array_equal(wsinorm.normalize(create_tissue_image(), reference), expected)
    with pytest.raises(WsinormError, match="fitted for macenko, not reinhard"):
        wsinorm.normalize(create_tissue_image(), reference, method="reinhard")


@pytest.mark.parametrize("function", [wsinorm.normalize, wsinorm.separate])
def test_dask_array_stays_lazy_and_has_one_fit(function):
    def fail_on_compute(*arguments, **options):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=fail_on_compute):
        lazy = function(dask.array.from_array(create_tissue_image(), chunks=(190, 256, 1)))
    expected = function(create_tissue_image())
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(lazy.compute(), expected)


def test_dask_array_works_on_a_single_worker_thread_even_if_persisted():
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        array = dask.array.from_array(create_tissue_image(), chunks=256)
        for variant in (array, (array + 0).persist()):
            assert np.array_equal(wsinorm.normalize(variant).compute(), wsinorm.normalize(create_tissue_image()))


@pytest.mark.parametrize("function", [wsinorm.normalize, wsinorm.separate])
def test_each_image_of_a_batch_can_have_its_own_source(function):
    batch = np.stack([create_tissue_image(200, 160, k, strength=0.6 + 0.3 * k) for k in range(3)])
    profiles = [wsinorm.fit(image) for image in batch[::-1]]
    for variant in (batch, list(batch), dask.array.from_array(batch, chunks=(2, 100, 100, 3))):
        assert np.array_equal(function(variant, source="each"), [function(image) for image in batch])
        expected = [function(image, source=profile) for image, profile in zip(batch, profiles, strict=True)]
        assert np.array_equal(function(variant, source=profiles), expected)
    for variant in (batch[:2], batch[0]):
        with pytest.raises(WsinormError, match="there are 3 sources for"):
            function(variant, source=profiles)
    with pytest.raises(WsinormError, match=r"image 1 of the batch: .*BGR"):
        function(np.stack([create_tissue_image(), create_tissue_image()[..., ::-1]]), source="each")


def test_alternating_sources_match_separate_calls():
    profiles = [wsinorm.fit(create_tissue_image(200, 160, k, strength=0.6 + 0.1 * k)) for k in range(6)]
    alone = [[wsinorm.normalize(create_tissue_image(), source=profile) for _ in range(40)][-1] for profile in profiles]
    assert np.array_equal([wsinorm.normalize(create_tissue_image(), source=one) for one in profiles * 2], alone * 2)

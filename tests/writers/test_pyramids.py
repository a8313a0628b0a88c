import json
import re
from dataclasses import replace

import numpy as np
import openslide
import pytest
import pyvips
import tifffile
import zarr
from distributed import Client
from helpers.slides import (
    compute_expected_downsample,
    create_tissue_image,
    get_file_stamps,
    have_same_pixels,
    read_output_levels,
    run_cli,
    write_slide,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

import wsinorm
from wsinorm._utils.geometry import Region
from wsinorm.engine.disk_space import PROBE_SIZE
from wsinorm.engine.prepare import OutputRenderer
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.writers.formats import load_output_metadata

#: The file name and the options of each lossless pyramid format.
LOSSLESS_OUTPUTS = [
    ("a.zarr", {}),
    ("a.zarr", {"ngff": "0.5"}),
    ("a.tiff", {"lossless": True}),
    ("a.ome.tiff", {"lossless": True}),
]


@pytest.fixture
def slide_path(tmp_path):
    return write_slide(tmp_path / "slide.tiff", create_tissue_image(701, 499))


def assert_is_pyramid_of(expected_level0, output_path):
    levels = read_output_levels(output_path)
    assert np.array_equal(levels[0], expected_level0)
    expected = expected_level0
    for level, actual in enumerate(levels):
        height, width = actual.shape[:2]
        assert (height, width) == tuple(max(length >> level, 1) for length in expected_level0.shape[:2])
        np.testing.assert_allclose(actual, expected[:height, :width], atol=1e-5)
        expected = compute_expected_downsample(expected)
    return levels


@pytest.mark.slow
@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(
    width=st.integers(1, 400),
    height=st.integers(1, 300),
    chunk_size=st.sampled_from([16, 48, 128]),
    worker_count=st.integers(1, 3),
    output=st.sampled_from(LOSSLESS_OUTPUTS),
)
def test_any_size_chunk_size_and_worker_count_gives_exact_pyramid(
    tmp_path_factory, width, height, chunk_size, worker_count, output
):
    directory = tmp_path_factory.mktemp("any")
    name, options = output
    image = create_tissue_image()[100 : 100 + height, 100 : 100 + width]
    profile = wsinorm.fit(create_tissue_image())
    input_path = write_slide(directory / "in.tiff", image, tile=64)
    wsinorm.normalize_slide(
        input_path, directory / name, source=profile, chunk_size=chunk_size, workers=worker_count, **options
    )
    *finer_levels, coarsest_level = assert_is_pyramid_of(wsinorm.normalize(image, source=profile), directory / name)
    assert all(max(level.shape[:2]) > chunk_size for level in finer_levels)
    assert max(coarsest_level.shape[:2]) <= chunk_size
    assert wsinorm.verify(directory / name).fault is None


@pytest.mark.slow
@pytest.mark.parametrize("survey", ["sample", "all"])
def test_dask_workers_give_same_profile_and_pixels_as_one_process(tmp_path, survey):
    image = np.tile(create_tissue_image(1100, 900), (3, 3, 1))
    write_slide(tmp_path / "in.tiff", image, compression=None)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        wsinorm.normalize_slide(tmp_path / "in.tiff", tmp_path / "a.zarr", survey=survey, chunk_size=192)
        task_names = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert {"overview", "survey", "fit", "normalize", "pyramid"} <= set(task_names)
    profile = wsinorm.fit(image, survey=survey)
    assert wsinorm.Profile.from_dict(load_output_metadata(str(tmp_path / "a.zarr")).source) == profile
    assert_is_pyramid_of(wsinorm.normalize(image, source=profile), tmp_path / "a.zarr")


def test_each_pixel_is_rendered_once(tmp_path, slide_path, monkeypatch):
    render_counts = np.zeros((499, 701), int)
    render = OutputRenderer.render

    def count_and_render(renderer, region, out):
        if region.width != PROBE_SIZE:  # Regions of that size serve only to estimate the output's size.
            render_counts[region.slices] += 1
        return render(renderer, region, out)

    monkeypatch.setattr(OutputRenderer, "render", count_and_render)
    wsinorm.normalize_slide(slide_path, tmp_path / "a.zarr", chunk_size=32)
    assert (render_counts == 1).all()


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
@pytest.mark.parametrize("mpp", [0.25, None])
def test_ome_libraries_read_zarr_with_correct_channels_and_scale(tmp_path, ngff, mpp):
    pytest.importorskip("ome_zarr")
    from ome_zarr.io import parse_url
    from ome_zarr.reader import Reader
    from ome_zarr_models import open_ome_zarr

    input_path = write_slide(tmp_path / "in.tiff", create_tissue_image(), mpp=mpp)
    output_path = tmp_path / "a.zarr"
    wsinorm.normalize_slide(input_path, output_path, ngff=ngff, chunk_size=256)
    assert type(open_ome_zarr(zarr.open_group(output_path, mode="r"), version=ngff)).__name__ == "Image"
    [image] = Reader(parse_url(output_path))()
    assert np.array_equal(np.moveaxis(np.asarray(image.data[0]), 0, -1), wsinorm.normalize(create_tissue_image()))
    assert image.metadata["channel_names"] == ["Red", "Green", "Blue"]
    unit = "micrometer" if mpp else None
    assert [axis.get("unit") for axis in image.metadata["axes"]] == [None, unit, unit]
    pixel_size = mpp or 1
    assert image.metadata["coordinateTransformations"][2] == [
        {"type": "scale", "scale": [1, 4 * pixel_size, 4 * pixel_size]},
        {"type": "translation", "translation": [0, 1.5 * pixel_size, 1.5 * pixel_size]},
    ]
    assert wsinorm.open(output_path).properties.get("openslide.mpp-x") == ("0.25" if mpp else None)


@pytest.mark.parametrize(("options", "max_error"), [({}, 4), ({"quality": 95}, 2.5), ({"lossless": True}, 0)])
def test_openslide_tifffile_and_libvips_read_tiff(tmp_path, slide_path, options, max_error):
    output_path = tmp_path / "a.tiff"
    wsinorm.normalize_slide(slide_path, output_path, chunk_size=256, **options)
    slide = openslide.OpenSlide(output_path)
    vips_image = pyvips.Image.tiffload(str(output_path))
    assert slide.level_dimensions == ((701, 499), (350, 249), (175, 124))
    assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.5)
    assert 1000 / vips_image.xres == pytest.approx(0.5)
    assert tifffile.TiffFile(output_path).is_bigtiff
    expected = wsinorm.normalize(create_tissue_image(701, 499))
    openslide_pixels = slide.read_region((0, 0), 0, (701, 499)).convert("RGB")
    for pixels in (openslide_pixels, vips_image.numpy(), tifffile.imread(output_path)):
        assert np.abs(np.asarray(pixels, int) - expected).mean() <= max_error


def test_tiff_has_no_pixel_size_if_source_has_none(tmp_path):
    input_path = write_slide(tmp_path / "in.tiff", create_tissue_image(), mpp=None)
    wsinorm.normalize_slide(input_path, tmp_path / "a.tiff")
    assert "openslide.mpp-x" not in openslide.OpenSlide(tmp_path / "a.tiff").properties


@pytest.mark.parametrize(("name", "options"), [*LOSSLESS_OUTPUTS, ("a.tiff", {})])
def test_missing_source_tiles_are_white_and_not_stored(tmp_path, name, options):
    image = create_tissue_image(512, 512)
    tiles = (image[y : y + 256, x : x + 256] if x < 512 else None for y in (0, 256) for x in range(0, 4096, 256))
    tifffile.imwrite(tmp_path / "in.tiff", tiles, shape=(512, 4096, 3), dtype="u1", tile=(256, 256), compression="zlib")
    output_path = tmp_path / name
    wsinorm.normalize_slide(tmp_path / "in.tiff", output_path, chunk_size=128, **options)
    level0 = read_output_levels(output_path)[0]
    assert (level0[:, 512:] == 255).all()
    assert np.abs(level0[:, :512].astype(int) - wsinorm.normalize(image)).mean() < 4
    assert wsinorm.verify(output_path).fault is None
    if name == "a.tiff":
        assert openslide.OpenSlide(output_path).read_region((3000, 0), 0, (1, 1)).getpixel((0, 0)) == (255,) * 4
        assert len(set(tifffile.TiffFile(output_path).pages[0].dataoffsets)) == 16 + 1
    elif name == "a.zarr":
        level0_files = [path for path in (output_path / "0").rglob("*") if path.is_file()]
        assert len(level0_files) <= 16 + 1


@pytest.mark.parametrize(("name", "options"), LOSSLESS_OUTPUTS)
def test_nothing_is_read_outside_scanned_bounds(tmp_path, slide_path, name, options):
    profile = wsinorm.fit(create_tissue_image())
    bounds = Region(300, 270, 150, 100)
    slide = SlideRef.from_path(slide_path).open()
    slide.info = replace(slide.info, scanned=bounds)
    read = slide._read
    requested_regions = []

    def record_and_read(region, level):
        requested_regions.append(region)
        return read(region, level)

    slide._read = record_and_read
    wsinorm.normalize_slide(slide_path, tmp_path / name, source=profile, chunk_size=16, **options)
    expected = np.full((499, 701, 3), 255, np.uint8)
    expected[270:370, 300:450] = wsinorm.normalize(create_tissue_image(701, 499)[270:370, 300:450], source=profile)
    assert_is_pyramid_of(expected, tmp_path / name)
    assert all(region.intersect(bounds) == region for region in requested_regions)


def test_clear_glass_preserves_tissue_and_isolated_pixels_at_any_chunk_size(tmp_path):
    noise = np.random.default_rng(0).integers(-2, 3, (1024, 2048, 3)).astype(np.uint8)
    image = noise + np.uint8([238, 234, 228])
    image[:500, :700] = create_tissue_image()
    image[900, 1900] = (120, 60, 140)
    input_path = write_slide(tmp_path / "in.tiff", image)
    for chunk_size in (128, 336):
        wsinorm.normalize_slide(input_path, tmp_path / f"{chunk_size}.zarr", clear_glass=True, chunk_size=chunk_size)
    cleared = read_output_levels(tmp_path / "128.zarr")[0]
    is_stained = image.min(axis=-1) < 200
    assert np.array_equal(cleared, read_output_levels(tmp_path / "336.zarr")[0])
    assert np.array_equal(cleared[is_stained], wsinorm.normalize(image)[is_stained])
    assert (cleared[:700, 1000:] == 255).all()
    assert not (tmp_path / "128.zarr/0/0/2/12").exists()


def test_mpp_resamples_and_requires_source_mpp(tmp_path):
    image = create_tissue_image()
    input_path = write_slide(tmp_path / "in.tiff", image, mpp=None)
    with pytest.raises(wsinorm.WsinormError, match="source_mpp"):
        wsinorm.normalize_slide(input_path, tmp_path / "a.zarr", mpp=0.5)
    outcome = wsinorm.normalize_slide(input_path, tmp_path / "a.zarr", mpp=0.5, source_mpp=0.25, chunk_size=64)
    assert (outcome.width, outcome.height, outcome.mpp) == (350, 250, (0.5, 0.5))
    assert_is_pyramid_of(wsinorm.normalize(compute_expected_downsample(image), source=image), tmp_path / "a.zarr")


def test_icc_profile_is_applied_first_and_not_embedded(tmp_path):
    # This is sRGB with its red and blue primaries swapped, so converting a BGR image gives RGB.
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    bgr_profile = srgb_profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    input_path = write_slide(tmp_path / "in.tiff", create_tissue_image()[..., ::-1], iccprofile=bgr_profile)
    for name in ("a.tiff", "a.png"):
        wsinorm.normalize_slide(input_path, tmp_path / name, icc=True, lossless=True)
        with Image.open(tmp_path / name) as image:
            assert np.abs(np.asarray(image, int) - wsinorm.normalize(create_tissue_image())).mean() < 0.5
            assert not image.info.get("icc_profile")


def test_separated_slide_equals_separated_array(tmp_path, slide_path):
    output_path = tmp_path / "a.zarr"
    wsinorm.separate_slide(slide_path, output_path, chunk_size=32)
    assert_is_pyramid_of(wsinorm.separate(create_tissue_image(701, 499)), output_path)
    channels = zarr.open_group(output_path).attrs["omero"]["channels"]
    assert [channel["label"] for channel in channels] == ["hematoxylin", "eosin"]
    with pytest.raises(wsinorm.WsinormError, match=r"Write \.zarr"):
        wsinorm.separate_slide(slide_path, tmp_path / "a.png")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.zarr", "a.svs", "a.ome.tiff", "a.tiff", "a.png"])
def test_labels_and_free_text_are_never_copied(tmp_path, name):
    description = "Aperio Image Library v12\n700x500|AppMag = 20|MPP = 0.5|Patient = Jane Roe"
    input_path = write_slide(tmp_path / "in.svs", create_tissue_image(), description=description, mpp=None)
    for subfile_type, image_name in enumerate(("thumbnail", "label")):
        tags = {"description": f"Aperio\n{image_name} Jane Roe", "subfiletype": subfile_type, "metadata": None}
        tifffile.imwrite(input_path, create_tissue_image()[:50, :70], append="force", **tags)
    assert "label" in openslide.OpenSlide(input_path).associated_images

    output_path = tmp_path / "out" / name
    wsinorm.normalize_slide(input_path, output_path)
    assert not any(b"Jane" in path.read_bytes() for path in output_path.parent.rglob("*") if path.is_file())
    metadata = load_output_metadata(str(output_path))
    assert b"Jane" not in metadata.to_bytes()
    assert metadata.layout.objective_power == 20
    if name == "a.svs":
        assert list(openslide.OpenSlide(output_path).associated_images) == ["thumbnail"]
    assert "Jane" not in str(dict(wsinorm.open(input_path).properties))
    assert "Jane" not in run_cli("info", input_path).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["skin-jpeg.svs", "skin-dicom", "skin-webp.tiff", "frozen-jpeg2000.svs", "breast-placeholder-mpp.tiff"]
)
def test_real_slide_output_has_exact_pixels_and_estimated_size(tmp_path, data, name):
    input_path = data / "slides" / name
    output_path = tmp_path / "a.zarr"
    result = run_cli("normalize", input_path, "-o", output_path, "--json")
    assert (result.returncode, json.loads(result.stdout)["status"]) == (0, "done"), result.stderr
    slide = SlideRef.from_path(input_path).open()
    expected = wsinorm.normalize(slide.read(slide.size.region).rgb, source=wsinorm.fit(input_path))
    assert np.array_equal(read_output_levels(output_path)[0], expected)

    estimated_megabytes, estimated_file_count = re.search(r"about ([\d.]+) MB in (\d+) files", result.stderr).groups()
    file_sizes = [(output_path / file_name).stat().st_size for file_name in get_file_stamps(output_path)]
    assert sum(file_sizes) == pytest.approx(float(estimated_megabytes) * 1e6, rel=0.5)
    assert len(file_sizes) == pytest.approx(int(estimated_file_count), abs=15)


def test_output_is_valid_as_input(tmp_path, slide_path):
    wsinorm.normalize_slide(slide_path, tmp_path / "a.zarr", ngff="0.5")
    wsinorm.normalize_slide(slide_path, tmp_path / "a.tiff", lossless=True)
    for name in ("a.zarr", "a.tiff"):
        wsinorm.normalize_slide(tmp_path / name, tmp_path / f"{name}.zarr", "dark")
    assert have_same_pixels(tmp_path / "a.zarr.zarr", tmp_path / "a.tiff.zarr")


def test_anisotropic_pixel_size_is_kept_at_every_level(tmp_path):
    input_path = write_slide(
        tmp_path / "in.tiff", create_tissue_image(), mpp=None, resolution=(40000, 20000), resolutionunit=3
    )
    for name in ("a.zarr", "a.tiff", "a.ome.tiff"):
        assert wsinorm.normalize_slide(input_path, tmp_path / name, chunk_size=256).mpp == (0.25, 0.5)
        assert SlideRef.from_path(tmp_path / name).open().mpp == (0.25, 0.5)
    datasets = zarr.open_group(tmp_path / "a.zarr").attrs["multiscales"][0]["datasets"]
    assert datasets[1]["coordinateTransformations"][0]["scale"] == [1, 1.0, 0.5]
    resolutions = [page.resolution for page in tifffile.TiffFile(tmp_path / "a.tiff").pages]
    assert resolutions == [(40000, 20000), (20000, 10000), (10000, 5000)]


def test_resampled_output_has_scaled_objective_power(tmp_path):
    input_path = write_slide(tmp_path / "in.svs", create_tissue_image(), description="Aperio\n|AppMag = 40|MPP = 0.25")
    wsinorm.normalize_slide(input_path, tmp_path / "a.svs", mpp=1.0)
    properties = openslide.OpenSlide(tmp_path / "a.svs").properties
    assert properties["openslide.objective-power"] == "10"
    assert properties["openslide.mpp-x"] == "1"


@pytest.mark.slow
def test_scanned_bounds_are_stored_with_output(tmp_path, slide_path):
    slide = SlideRef.from_path(slide_path).open()
    slide.info = replace(slide.info, scanned=Region(300, 270, 150, 100))
    for name in ("a.zarr", "a.svs"):
        wsinorm.normalize_slide(slide_path, tmp_path / name, source=create_tissue_image())
        assert json.loads(run_cli("info", tmp_path / name, "--json").stdout)["scanned"] == [300, 270, 150, 100]
    assert wsinorm.open(tmp_path / "a.zarr").properties["openslide.bounds-y"] == "270"

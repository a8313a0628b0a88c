"""Decoding, resampling, thumbnails and discovery, compared with OpenSlide, Pillow and known pixels."""

import os
import shutil

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import zarr
from helpers.slides import compute_expected_downsample, create_tissue_image, write_slide
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from wsinorm._utils.geometry import Region
from wsinorm.color.pixels import Pixels
from wsinorm.errors import InputError, ReadError, UnsupportedInputError
from wsinorm.io.discovery import find_inputs
from wsinorm.io.readers import thumbnail
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.readers.resample import ResampledSlide
from wsinorm.io.readers.slide import ArraySlide

APERIO_DESCRIPTION = "Aperio Image Library v12\n700x500 (240x240) JPEG/RGB Q=70|AppMag = 20|MPP = 0.25"


def read_level0(slide):
    return slide.read(slide.size.region).rgb


def assert_reads_as_openslide(path, slide):
    """Compare random regions, some of which extend beyond the slide."""
    openslide_handle = openslide.OpenSlide(path)
    rng = np.random.default_rng(0)
    for x, y in rng.integers(-100, slide.size, (12, 2)).tolist():
        expected = np.asarray(openslide_handle.read_region((x, y), 0, (333, 290)))
        expected_alpha = expected[..., 3]
        is_visible = expected_alpha > 0
        rgb, alpha = slide.read(Region(x, y, 333, 290))
        assert np.array_equal(rgb[is_visible], expected[..., :3][is_visible])
        assert (expected_alpha == (255 if alpha is None else alpha)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "jpeg"},
        {"compression": "jpeg", "subsampling": (1, 1), "tile": 240, "description": APERIO_DESCRIPTION},
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}, "subsampling": (1, 1)},
        {"compression": 33005, "description": APERIO_DESCRIPTION},
        {"compression": "lzw", "predictor": True},
        {"compression": None},
    ],
)
def test_direct_decoder_equals_openslide(tmp_path, options):
    path = write_slide(tmp_path / "a.tiff", create_tissue_image(), **options)
    slide = open_slide(path)
    assert 0 in slide.direct_levels
    assert_reads_as_openslide(path, slide)


@pytest.mark.parametrize("subsampling", ["422", "444"])
def test_aperio_ycbcr_jpeg2000_equals_openslide_for_every_chroma_value(tmp_path, subsampling):
    cr, cb = np.mgrid[:256, :256].repeat(2, 1).repeat(2, 2)
    luma = np.random.default_rng(0).integers(0, 256, cb.shape)
    ycbcr = np.dstack([luma, cb, cr]).astype(np.uint8)
    tile = imagecodecs.jpeg2k_encode(ycbcr, 0, codecformat="j2k", colorspace="sycc", mct=False, subsampling=subsampling)
    path = tmp_path / "a.svs"
    layout = {"shape": ycbcr.shape, "dtype": "u1", "tile": (512, 512), "compression": 33003, "photometric": "rgb"}
    tifffile.imwrite(path, iter([tile]), description=APERIO_DESCRIPTION, metadata=None, **layout)
    slide = open_slide(path)
    assert 0 in slide.direct_levels
    expected = openslide.OpenSlide(path).read_region((0, 0), 0, (512, 512)).convert("RGB")
    assert np.array_equal(read_level0(slide), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_direct", "expected_mpp"),
    [
        ("skin-jpeg.svs", True, 0.499),
        ("skin-dicom/1.dcm", True, 0.499),
        ("pancreas-105mpx.tiff", True, 0.263018),
        ("frozen-jpeg2000.svs", True, None),
        ("breast-placeholder-mpp.tiff", True, None),
        ("ihc-jpeg2000-ycbcr.svs", True, 0.5026),
        ("fluorescence.ndpi", False, 0.228175),
    ],
)
def test_real_slide_equals_openslide(data, name, is_direct, expected_mpp):
    path = data / "slides" / name
    slide = open_slide(path)
    assert bool(slide.direct_levels) == is_direct
    if expected_mpp is None:
        assert slide.mpp is None
    else:
        assert slide.mpp == pytest.approx((expected_mpp, expected_mpp), rel=1e-4)
    assert_reads_as_openslide(path, slide)


@pytest.mark.parametrize(
    "write_image",
    [
        lambda path, rgb: tifffile.imwrite(path, rgb),
        lambda path, rgb: tifffile.imwrite(path, rgb, compression="lzw", rowsperstrip=37),
        lambda path, rgb: tifffile.imwrite(path, rgb.astype(">u2") * 257, byteorder=">"),
        lambda path, rgb: tifffile.imwrite(path, rgb.astype("u2") * 257, tile=(128, 128)),
        lambda path, rgb: tifffile.imwrite(path, rgb.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        lambda path, rgb: tifffile.imwrite(
            path, rgb.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", tile=(128, 128)
        ),
        lambda path, rgb: tifffile.imwrite(
            path, rgb, tile=(128, 128), compression="webp", compressionargs={"lossless": True}
        ),
        lambda path, rgb: tifffile.imwrite(path, rgb, tile=(128, 128), ome=True, compression="zstd"),
        lambda path, rgb: tifffile.imwrite(
            path, rgb.transpose(2, 0, 1), tile=(128, 128), ome=True, photometric="minisblack", metadata={"axes": "CYX"}
        ),
        lambda path, rgb: Image.fromarray(rgb).convert("RGBA").save(path),
        lambda path, rgb: Image.fromarray(rgb).save(path, "PNG"),
        lambda path, rgb: Image.fromarray(rgb).save(path, "BMP"),
    ],
)
def test_every_lossless_container_gives_same_pixels(tmp_path, write_image):
    write_image(tmp_path / "a.tif", create_tissue_image())
    slide = open_slide(tmp_path / "a.tif")
    assert np.array_equal(read_level0(slide), create_tissue_image())
    assert np.array_equal(slide.read(Region(129, 38, 200, 99)).rgb, create_tissue_image()[38:137, 129:329])
    assert slide.mpp is None


def test_ome_tiff_keeps_its_pyramid_and_pixel_size(tmp_path):
    scale = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.26}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(create_tissue_image(), tile=(128, 128), subifds=1, metadata=scale)
        writer.write(create_tissue_image()[::2, ::2], tile=(128, 128), subfiletype=1)
    slide = open_slide(tmp_path / "a.ome.tif")
    assert (slide.info.levels, slide.mpp) == (((700, 500), (350, 250)), (0.25, 0.26))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_from_ome_zarr_py_keeps_pixels_and_mpp(tmp_path, version):
    pytest.importorskip("ome_zarr")
    from ome_zarr.format import FormatV04, FormatV05
    from ome_zarr.writer import write_multiscale

    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2 if version == "0.4" else 3)
    write_multiscale(
        [create_tissue_image().transpose(2, 0, 1)[None, :, None]],
        group,
        FormatV04() if version == "0.4" else FormatV05(),
        axes=list("tczyx"),
        scale={"t": 1, "c": 1, "z": 1, "y": 500, "x": 250},
        axes_units=dict.fromkeys("zyx", "nanometer"),
    )
    slide = open_slide(tmp_path / "a.zarr")
    assert np.array_equal(read_level0(slide), create_tissue_image())
    assert slide.mpp == (0.25, 0.5)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(create_tissue_image())).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_level0(open_slide(tmp_path / "a.png")), create_tissue_image())


@pytest.mark.parametrize("dpi", [72, 96, 300, 25.4])
def test_placeholder_resolution_gives_unknown_mpp(tmp_path, dpi):
    Image.fromarray(create_tissue_image()).save(tmp_path / "a.png", dpi=(dpi, dpi))
    write_slide(tmp_path / "a.tiff", create_tissue_image(), mpp=25400 / dpi)
    assert open_slide(tmp_path / "a.png").mpp is None
    assert open_slide(tmp_path / "a.tiff").mpp is None


@pytest.mark.parametrize("name", ["a.tiff", "a.png", "a.jpg", "a.webp", "stripped.tif"])
@pytest.mark.parametrize("remaining_fraction", [0.0, 0.0001, 0.5, 0.98])
def test_truncated_file_is_rejected(tmp_path, name, remaining_fraction):
    path = tmp_path / name
    if name == "a.tiff":
        write_slide(path, create_tissue_image(), levels=2)
    else:
        Image.fromarray(create_tissue_image()).save(path)
    os.truncate(path, int(path.stat().st_size * remaining_fraction))
    with pytest.raises(InputError, match=f"{name}: .*truncated"):
        open_slide(path)


@pytest.mark.parametrize("name", ["skin-jpeg.svs", "pancreas-105mpx.tiff", "fluorescence.ndpi", "skin-dicom/1.dcm"])
def test_truncated_real_slide_is_rejected(tmp_path, data, name):
    path = shutil.copyfile(data / "slides" / name, tmp_path / os.path.basename(name))
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(InputError, match=r"truncated|incomplete|damaged"):
        read_level0(open_slide(path))


@pytest.mark.parametrize("options", [{"compression": "jpeg"}, {"compression": "jpeg", "ome": True}, {}])
def test_damaged_tile_is_located_and_other_tiles_remain_readable(tmp_path, options):
    path = tmp_path / "a.tiff"
    tifffile.imwrite(path, create_tissue_image(), tile=(256, 256), **{"compression": "zlib"} | options)
    with tifffile.TiffFile(path) as tiff, open(path, "r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[5] + tiff.pages[0].databytecounts[5] // 2)
        file.write(bytes(tiff.pages[0].databytecounts[5] // 2))
    slide = open_slide(path)
    with pytest.raises(ReadError, match=r"the tile at \(512, 256\) is damaged"):
        read_level0(slide)
    assert np.abs(slide.read(Region(0, 0, 256, 256)).rgb.astype(int) - create_tissue_image()[:256, :256]).mean() < 4


@pytest.mark.parametrize(
    ("array", "options"),
    [(np.zeros((300, 300), "u1"), {"tile": (128, 128)}), (np.zeros((5, 64, 64, 3), "u1"), {"ome": True})],
)
def test_grayscale_image_or_stack_is_unsupported(tmp_path, array, options):
    tifffile.imwrite(tmp_path / "a.tif", array, **options)
    with pytest.raises(UnsupportedInputError, match="not one RGB image"):
        open_slide(tmp_path / "a.tif")


def test_icc_conversion_equals_pillow(data):
    path = data / "slides" / "ihc-jpeg2000-ycbcr.svs"
    region = Region(6000, 5000, 400, 300)
    openslide_handle = openslide.OpenSlide(path)
    profile = openslide_handle.color_profile
    stored = openslide_handle.read_region((region.x, region.y), 0, (region.width, region.height)).convert("RGB")
    expected = ImageCms.profileToProfile(
        stored, profile, ImageCms.createProfile("sRGB"), ImageCms.getDefaultIntent(profile)
    )
    assert not np.array_equal(expected, stored)
    assert np.array_equal(open_slide(path, icc=True).read(region).rgb, expected)


def test_downsampling_by_two_averages_four_pixels():
    slide = ResampledSlide(ArraySlide(Pixels(create_tissue_image())), (2, 2))
    assert np.array_equal(read_level0(slide), compute_expected_downsample(create_tissue_image()))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.floats(0.4, 9), st.integers(1, 50))
def test_resampled_regions_equal_single_read(scale, cell_size):
    image = create_tissue_image()[200:290, 300:420]
    slide = ResampledSlide(ArraySlide(Pixels(image)), (scale, scale))
    expected = read_level0(slide)
    cells = list(slide.size.region.iter_tiles(cell_size))
    for cell in cells[:: max(60 // cell_size, 1)]:
        region = cell.intersect(slide.size.region)
        assert np.array_equal(slide.read(region).rgb, expected[region.slices])
    assert expected.mean() == pytest.approx(image.mean(), abs=3)


def test_thumbnail_of_large_slide_without_pyramid_is_built_from_probes(tmp_path, monkeypatch):
    image = np.full((4096, 4096, 3), 240, np.uint8)
    image[:2048, 2048:] = (150, 80, 160)
    slide = open_slide(write_slide(tmp_path / "a.tiff", image))
    read_areas = []
    original_read = slide.read

    def record_read(region):
        read_areas.append(region.area)
        return original_read(region)

    monkeypatch.setattr(thumbnail, "MAX_READ_PIXELS", 1 << 20)
    monkeypatch.setattr(slide, "read", record_read)
    is_correct = (thumbnail.create_thumbnail(slide, 8).rgb == image[::8, ::8]).all(axis=-1)
    assert is_correct.mean() > 0.97
    assert sum(read_areas) < slide.size.area / 2


def test_directory_search_skips_data_files_hidden_files_and_outputs(tmp_path):
    files = ["u1/a.SVS", "u1/logs/a.parcel", "b.mrxs", "b/Data0.jpg", "c.ome.zarr/.zgroup", "c.ome.zarr/x.png"]
    files += ["d.v2.png", "._d.v2.png", "notes.txt", "out/e.png", "f.zarr.partial/g.png", "h.vms", "h(0,1).jpg"]
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "u1" / "loop").symlink_to(tmp_path)
    inputs = find_inputs([tmp_path, tmp_path / "b.mrxs"], excluded_path=str(tmp_path / "out"))
    assert sorted(slide_input.name for slide_input in inputs) == ["a", "b", "c", "d.v2", "h"]


def test_dicom_directory_is_one_slide(data):
    inputs = find_inputs([data / "slides"])
    assert [slide_input.name for slide_input in inputs if "dicom" in slide_input.path] == ["skin-dicom"]
    assert open_slide(data / "slides" / "skin-dicom").size == (2220, 2967)

"""Scenes, bit depths, channels and color spaces as containers declare them, and containers that cannot be read."""

import io
import os

import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
import simplejpeg
import tifffile
import zarr
from helpers.slides import create_tissue_image, run_cli, write_slide
from PIL import Image, ImageOps

import wsinorm
from wsinorm._utils.geometry import Region
from wsinorm.errors import DamagedFileError, InputError, InvalidArgumentError, UnsupportedInputError, WsinormError
from wsinorm.io.discovery import find_inputs
from wsinorm.io.readers import thumbnail
from wsinorm.io.readers.registry import list_scene_sizes, open_slide

SCAN = create_tissue_image(320, 256)
SECOND_SCAN = create_tissue_image(384, 400, 1)
LABEL = create_tissue_image(500, 450, 2)
SCAN_METADATA = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
APERIO_DESCRIPTION = "Aperio Image Library v12\n700x500 (240x240) JPEG/RGB Q=70|AppMag = 20|MPP = 0.25"
MAX_SAMPLE_VALUE_TAG = 281
ORIENTATION_TAG = 274


def read_level0(path):
    slide = open_slide(path)
    return slide.read(slide.size.region).rgb


def write_ome_zarr(path, images, xml=None, channel_labels=()):
    """Write `images`, pairs of a name and samples, in bioformats2raw's layout."""
    root = zarr.open_group(path, mode="w", zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for index, (name, samples) in enumerate(images):
        omero = {"channels": [{"label": label} for label in channel_labels]}
        multiscales = [{"name": name, "datasets": [{"path": "0"}]}]
        group = root.create_group(str(index), attributes={"multiscales": multiscales, "omero": omero})
        group.create_array("0", data=samples.transpose(2, 0, 1)[None, :, None])
    if xml:
        root.create_group("OME")
        (path / "OME/METADATA.ome.xml").write_text(xml)
    return path


def write_two_scenes(directory, layout):
    """Write both scans with images that are not scans: a label, a macro image or a downsampled copy."""
    if layout == "zarr":
        images = [("label image", LABEL), ("macrophages", SCAN), ("b", SECOND_SCAN)]
        return write_ome_zarr(directory / "a.zarr", images)
    if layout == "pages":
        path = directory / "a.tif"
        with tifffile.TiffWriter(path) as writer:
            for image in (SCAN, SCAN[::4, ::4], SECOND_SCAN):
                writer.write(image, tile=(128, 128), metadata=None)
        return path
    path = directory / "a.ome.tif"
    with tifffile.TiffWriter(path) as writer:
        writer.write(LABEL, metadata={"Name": "x.vsi - label"} if layout == "named" else {})
        writer.write(SCAN, tile=(128, 128), metadata=SCAN_METADATA)
        writer.write(SECOND_SCAN, tile=(128, 128), metadata=SCAN_METADATA)
        writer.write(LABEL, tile=(128, 128), metadata={"PhysicalSizeX": 15, "PhysicalSizeY": 15})
    return path


@pytest.mark.parametrize("layout", ["named", "unnamed", "pages", "zarr"])
def test_scenes_include_scans_and_exclude_associated_images(tmp_path, layout):
    path = write_two_scenes(tmp_path, layout)
    outcomes = wsinorm.normalize_cohort([path], tmp_path / "out", format="png")
    assert [os.path.basename(outcome.output) for outcome in outcomes] == ["a-scene-1.png", "a-scene-2.png"]
    for outcome, scan in zip(outcomes, (SCAN, SECOND_SCAN), strict=True):
        assert np.array_equal(read_level0(outcome.output), wsinorm.normalize(scan))
    assert wsinorm.open(path, scene=2).dimensions == (384, 400)
    assert wsinorm.fit(path, scene=2) == wsinorm.fit(SECOND_SCAN)
    assert wsinorm.normalize_slide(path, tmp_path / "x.zarr", scene=2).width == 384
    for function in (wsinorm.open, wsinorm.fit, lambda path: wsinorm.normalize_slide(path, tmp_path / "y.zarr")):
        with pytest.raises(InvalidArgumentError, match=r"2 scenes \(1: 320 x 256 px; 2: 384 x 400 px\)"):
            function(path)


def test_second_scene_of_single_scan_file_is_rejected(tmp_path):
    path = write_slide(tmp_path / "a.tiff", create_tissue_image(), levels=3)
    assert len(list_scene_sizes(str(path))) <= 1
    with pytest.raises(InvalidArgumentError, match="no scene 2") as raised:
        wsinorm.open(path, scene=2)
    assert raised.value.parameter == "scene"


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_samples_are_scaled_by_declared_bit_depth_or_rejected(tmp_path, bit_depth):
    max_value = 2**bit_depth - 1
    samples = np.rint(SCAN * (max_value / 255)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.ome.tif", samples, metadata={"SignificantBits": bit_depth})
    tifffile.imwrite(tmp_path / "b.tif", samples, extratags=[(MAX_SAMPLE_VALUE_TAG, "H", 3, (max_value,) * 3, False)])
    xml = f'<OME xmlns="o"><Image><Pixels SignificantBits="{bit_depth}"/></Image></OME>'
    write_ome_zarr(tmp_path / "c.zarr", [("", samples)], xml)
    for name in ("a.ome.tif", "b.tif", "c.zarr"):
        assert np.array_equal(read_level0(tmp_path / name), SCAN)

    tifffile.imwrite(tmp_path / "d.tif", samples)
    (tmp_path / "e.png").write_bytes(imagecodecs.png_encode(samples))
    for name in ("d.tif", "e.png"):
        with pytest.raises(WsinormError, match="scale is unclear"):
            open_slide(tmp_path / name)


def test_16_bit_png_is_scaled_to_8_bits(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(SCAN.astype(np.uint16) * 257))
    assert np.array_equal(read_level0(tmp_path / "a.png"), SCAN)


@pytest.mark.parametrize("options", [{}, {"ome": True}, {"description": APERIO_DESCRIPTION, "metadata": None}])
@pytest.mark.parametrize("subsampling", ["444", "420"])
def test_ycbcr_tiles_tagged_rgb_are_decoded_as_ycbcr(tmp_path, subsampling, options):
    path = tmp_path / "a.tif"
    tile = simplejpeg.encode_jpeg(np.ascontiguousarray(SCAN[:256, :256]), 90, colorsubsampling=subsampling)
    layout = {"shape": (256, 256, 3), "dtype": "u1", "tile": (256, 256), "compression": "jpeg"}
    tifffile.imwrite(path, iter([tile]), photometric="ycbcr", **layout, **options)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.RGB)
    assert np.array_equal(read_level0(path), simplejpeg.decode_jpeg(tile))
    expected_mpp = (0.25, 0.25) if "description" in options else None
    assert open_slide(path).mpp == expected_mpp


@pytest.mark.parametrize(
    "channels", [{"Name": ["Blue", "red", "G"]}, {"Color": [0xFFFF, 0xFF0000FF - 2**32, 0xFF00FF]}]
)
def test_channels_are_ordered_by_name_or_display_color(tmp_path, channels):
    planes = SCAN[..., [2, 0, 1]].transpose(2, 0, 1)
    metadata = {"axes": "CYX", "Channel": channels}
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata=metadata)
    write_ome_zarr(tmp_path / "a.zarr", [("", SCAN[..., ::-1])], channel_labels=("Blue", "Green", "Red"))
    assert np.array_equal(read_level0(tmp_path / "a.ome.tif"), SCAN)
    assert np.array_equal(read_level0(tmp_path / "a.zarr"), SCAN)


@pytest.mark.parametrize("tile_shape", [None, (128, 128)])
@pytest.mark.parametrize(("extra_sample", "is_alpha"), [("unspecified", False), ("unassalpha", True)])
def test_fourth_sample_is_alpha_only_if_declared(tmp_path, tile_shape, extra_sample, is_alpha):
    samples = np.dstack([SCAN, np.zeros(SCAN.shape[:2], np.uint8)])
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", extrasamples=[extra_sample], tile=tile_shape)
    rgb, alpha = open_slide(tmp_path / "a.tif").read(Region(0, 0, 320, 256))
    if is_alpha:
        assert not alpha.any()
    else:
        assert alpha is None
        assert np.array_equal(rgb, SCAN)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_with_zeroed_sector_is_damaged_and_padded_jpeg_is_valid(tmp_path, progressive):
    stream = io.BytesIO()
    Image.fromarray(create_tissue_image()).save(stream, "JPEG", quality=95, progressive=progressive)
    jpeg = stream.getvalue()
    padded_jpeg = jpeg[:-2] + bytes(300) + jpeg[-2:]
    path = tmp_path / "a.jpg"
    for content in (jpeg, padded_jpeg, jpeg + b"trailer"):
        path.write_bytes(content)
        assert np.array_equal(read_level0(path), Image.open(stream))

    path.write_bytes(jpeg[:20480] + bytes(4096) + jpeg[24576:])
    with pytest.raises(DamagedFileError, match="damaged"):
        open_slide(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_tag_applies_to_plain_tiff_but_not_to_slide(tmp_path, orientation):
    image = Image.fromarray(SCAN)
    image.getexif()[ORIENTATION_TAG] = orientation
    tags = [(ORIENTATION_TAG, "H", 1, orientation, False)]
    tifffile.imwrite(tmp_path / "a.tif", SCAN, extratags=tags)
    tifffile.imwrite(tmp_path / "b.ome.tif", SCAN, extratags=tags, tile=(128, 128))
    assert np.array_equal(read_level0(tmp_path / "a.tif"), ImageOps.exif_transpose(image))
    assert np.array_equal(read_level0(tmp_path / "b.ome.tif"), SCAN)


@pytest.mark.parametrize(("unit", "pixels_per_unit"), [("\\u00B5m", 4), ("micron", 4), ("um", 4), ("mm", 4000)])
def test_imagej_unit_is_converted_to_mpp(tmp_path, unit, pixels_per_unit):
    resolution = (pixels_per_unit, pixels_per_unit)
    tifffile.imwrite(tmp_path / "a.tif", SCAN, imagej=True, resolution=resolution, metadata={"unit": unit})
    assert open_slide(tmp_path / "a.tif").mpp == pytest.approx((0.25, 0.25))


def test_each_scene_has_its_own_objective_power(tmp_path):
    objectives = "".join(f'<Objective ID="{power}" NominalMagnification="{power}"/>' for power in (2, 40, 20))
    images = "".join(f'<Image><ObjectiveSettings ID="{power}"/></Image>' for power in (20, 40))
    xml = f'<OME xmlns="o"><Instrument>{objectives}</Instrument>{images}</OME>'
    path = write_ome_zarr(tmp_path / "a.zarr", [("", SCAN), ("", SECOND_SCAN)], xml)
    assert [open_slide(path, scene=scene).info.objective_power for scene in (1, 2)] == [20, 40]


def test_qptiff_is_discovered_and_read(tmp_path):
    write_slide(tmp_path / "a.qptiff", SCAN, levels=2)
    [slide_input] = find_inputs([tmp_path])
    assert slide_input.name == "a"
    assert np.array_equal(read_level0(slide_input.path), SCAN)


@pytest.mark.parametrize(
    "options",
    [
        {"ome": True, "metadata": {"axes": "ZYXS"}, "tile": (128, 128)},
        {"volumetric": True, "description": APERIO_DESCRIPTION, "metadata": None, "tile": (1, 128, 128)},
    ],
)
def test_z_stack_is_unsupported_and_error_counts_focal_planes(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([SCAN] * 5), **options)
    with pytest.raises(UnsupportedInputError, match=r"it has 5 focal planes\. Export one"):
        open_slide(tmp_path / "a.tif")


@pytest.mark.parametrize("tile_shape", [None, (128, 128)])
@pytest.mark.parametrize("length", [0, 2**31, 2**32 - 1, 900_000])
def test_header_with_impossible_size_is_rejected(tmp_path, length, tile_shape):
    tifffile.imwrite(tmp_path / "a.tif", SCAN, tile=tile_shape, metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as tiff:
        for tag_name in ("ImageWidth", "ImageLength"):
            tiff.pages[0].tags[tag_name].overwrite(length)
    with pytest.raises(InputError, match=r"damaged|a side may have"):
        open_slide(tmp_path / "a.tif")


def test_missing_aperio_tile_in_coarse_level_matches_openslide(tmp_path):
    image = create_tissue_image(1024, 800)
    path = write_slide(tmp_path / "a.svs", image, 128, "jpeg", levels=2, description=APERIO_DESCRIPTION)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        byte_counts = tiff.pages[1].tags["TileByteCounts"]
        byte_counts.overwrite((0, *byte_counts.value[1:]))
    expected = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 1, (256, 200)))
    assert np.array_equal(open_slide(path).read(Region(0, 0, 256, 200), 1).rgb, expected[..., :3])


@pytest.mark.parametrize("size", [(1024, 800), (1023, 797)])
@pytest.mark.parametrize("is_direct", [True, False])
def test_coarse_level_read_in_halves_equals_single_read(tmp_path, size, is_direct):
    slide = wsinorm.open(write_slide(tmp_path / "a.tiff", create_tissue_image(*size), levels=2))
    if not is_direct:
        slide._slide.direct_levels = {}
    origins = [(round(x * slide.level_downsamples[1]), 81) for x in (30, 131)]
    halves = np.hstack([slide.read_array(origin, 1, (101, 90)) for origin in origins])
    assert np.array_equal(halves, slide.read_array(origins[0], 1, (202, 90)))


@pytest.mark.parametrize("compression", ["jpeg", None])
@pytest.mark.parametrize(("x", "y"), [(256, 3328), (2304, 1280)])
def test_small_biopsy_is_found_in_slide_without_pyramid(tmp_path, monkeypatch, compression, x, y):
    monkeypatch.setattr(thumbnail, "MAX_READ_PIXELS", 1 << 20)
    monkeypatch.setattr(thumbnail, "MIN_PROBE_COUNT", 16)
    monkeypatch.setattr(thumbnail, "MAX_PROBE_COUNT", 16)
    image = np.full((4352, 4352, 3), 240, np.uint8)
    image[y : y + 256, x : x + 512] = create_tissue_image(1024, 800)[300:556, 256:768]
    slide = wsinorm.open(write_slide(tmp_path / "a.tiff", image, compression=compression))
    patches = slide.patches(256, min_tissue=0.2)
    assert [(patch.x, patch.y) for patch in patches] == [(x, y), (x + 256, y)]


def test_info_succeeds_for_slide_above_pillow_pixel_limit(tmp_path):
    tile = simplejpeg.encode_jpeg(np.full((1024, 1024, 3), 240, np.uint8), colorsubsampling="420")
    layout = {"shape": (15360, 15360, 3), "dtype": "u1", "tile": (1024, 1024), "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "a.tif", iter([tile] * 225), **layout)
    result = run_cli("info", tmp_path / "a.tif")
    assert (result.returncode, result.stderr) == (0, "")


def write_dicom(path, frame=None, photometric="RGB", **overrides):
    """Write an instance with one 256 x 256 px JPEG 2000 `frame`, or without pixel data."""
    attributes = {
        "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
        "SOPInstanceUID": "1.2.3.4",
        "SeriesInstanceUID": "1.2.3",
        "Modality": "SM",
    }
    if frame:
        attributes |= {
            **dict.fromkeys(("Rows", "Columns", "TotalPixelMatrixRows", "TotalPixelMatrixColumns"), 256),
            "BitsAllocated": 8,
            "BitsStored": 8,
            "HighBit": 7,
            "SamplesPerPixel": 3,
            "NumberOfFrames": 1,
            "PixelRepresentation": 0,
            "PlanarConfiguration": 0,
            "PhotometricInterpretation": photometric,
            "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            "DimensionOrganizationType": "TILED_FULL",
            "PixelData": pydicom.encaps.encapsulate([frame]),
        }
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEG2000 if frame else pydicom.uid.ExplicitVRLittleEndian
    dataset.update(attributes | overrides)
    dataset.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize(
    ("photometric", "stored_mode", "has_color_transform"),
    [("RGB", "RGB", False), ("YBR_ICT", "RGB", True), ("YBR_ICT", "YCbCr", False)],
)
def test_dicom_slide_is_read_and_annotation_file_is_ignored(tmp_path, photometric, stored_mode, has_color_transform):
    expected = SCAN[:256, :256]
    samples = expected
    if stored_mode == "YCbCr":  # Pillow's conversion truncates, which would add half a level to the error.
        rgb_to_ycbcr = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
        samples = np.rint(expected @ rgb_to_ycbcr.T + [0, 128, 128]).astype(np.uint8)
    frame = imagecodecs.jpeg2k_encode(samples, 60, codecformat="j2k", mct=has_color_transform, reversible=False)
    write_dicom(tmp_path / "1.dcm", frame, photometric)
    write_dicom(tmp_path / "0.dcm", Modality="ANN", SeriesInstanceUID="1.9", SOPClassUID="1.2.840.10008.5.1.4.1.1.91.1")
    [slide_input] = find_inputs([tmp_path])
    assert np.abs(read_level0(slide_input.path).astype(int) - expected).mean() < 1


def test_valid_dicom_that_openslide_rejects_is_unsupported(tmp_path):
    write_dicom(tmp_path / "1.dcm", imagecodecs.jpeg2k_encode(SCAN[:256, :256]), TotalPixelMatrixFocalPlanes=3)
    with pytest.raises(UnsupportedInputError, match=r"cannot read this kind of dicom file .* Convert it"):
        open_slide(tmp_path / "1.dcm")

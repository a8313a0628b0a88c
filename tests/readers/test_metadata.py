"""Metadata that determines how a file is read: level spacings, NGFF 0.6, vendor fields and fluorescence."""

import os

import numpy as np
import pytest
import tifffile
import zarr
from helpers.slides import create_tissue_image, run_cli
from PIL import Image

from wsinorm._utils.geometry import Size
from wsinorm.errors import DamagedFileError, UnsupportedInputError
from wsinorm.io.readers import thumbnail
from wsinorm.io.readers.registry import list_scene_sizes, open_slide
from wsinorm.io.readers.slide import SlideInfo
from wsinorm.io.readers.spacing import remove_level_padding

RGB = create_tissue_image(640, 384)
PLANES = RGB.transpose(2, 0, 1)
TILED = {"tile": (128, 128), "metadata": None}


def read_level0(slide):
    return slide.read(slide.size.region).rgb


def create_padded_level(factor):
    level = np.asarray(Image.fromarray(RGB).reduce(factor))
    return np.pad(level, ((0, -level.shape[0] % 128), (0, -level.shape[1] % 128), (0, 0)))


def write_zarr(path, levels, multiscale, **attributes):
    group = zarr.open_group(path, mode="w", zarr_format=3)
    for index, planes in enumerate(levels):
        group.create_array(str(index), data=planes, chunks=(3, 128, 128))
    group.attrs["ome"] = {"multiscales": [multiscale], **attributes}
    return path


def create_axes(unit):
    spatial_axes = [{"name": name, "type": "space"} | ({"unit": unit} if unit else {}) for name in "yx"]
    return [{"name": "c", "type": "channel"}, *spatial_axes]


def write_padded_zarr(directory):
    datasets = [
        {"path": str(index), "coordinateTransformations": [{"type": "scale", "scale": [1, 2**index, 2**index]}]}
        for index in range(3)
    ]
    levels = [create_padded_level(2**index).transpose(2, 0, 1) for index in range(3)]
    return write_zarr(directory / "a.zarr", levels, {"axes": create_axes("micrometer"), "datasets": datasets})


def write_padded_tiff(directory):
    with tifffile.TiffWriter(directory / "a.tiff") as writer:
        for factor in (1, 2, 4):
            resolution = {"resolution": (20000 / factor,) * 2, "resolutionunit": "centimeter"}
            writer.write(create_padded_level(factor), subfiletype=0 if factor == 1 else 1, **resolution, **TILED)
    return directory / "a.tiff"


def write_padded_ome_tiff(directory):
    with tifffile.TiffWriter(directory / "a.ome.tiff") as writer:
        for factor in (1, 2, 4):
            layout = {"subifds": 2} if factor == 1 else {"subfiletype": 1}
            writer.write(create_padded_level(factor), tile=(128, 128), resolution=(20000 / factor,) * 2, **layout)
    return directory / "a.ome.tiff"


def write_philips_tiff(directory, factors=(1, 2, 4)):
    representations = "".join(
        '<DataObject ObjectType="PixelDataRepresentation"><Attribute Name="DICOM_PIXEL_SPACING">'
        f'"{factor / 4000}" "{factor / 4000}"</Attribute></DataObject>'
        for factor in factors
    )
    description = (
        '<DataObject ObjectType="DPUfsImport"><Attribute Name="PIM_DP_SCANNED_IMAGES"><Array>'
        '<DataObject ObjectType="DPScannedImage"><Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>'
        f'<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>{representations}</Array></Attribute>'
        "</DataObject></Array></Attribute></DataObject>"
    )
    with tifffile.TiffWriter(directory / "a.tiff") as writer:
        writer.write(RGB, description=description, software="Philips DP v1.0", **TILED)
        for factor in factors[1:]:
            writer.write(create_padded_level(factor), subfiletype=1, **TILED)
    return directory / "a.tiff"


@pytest.mark.parametrize(
    "write_pyramid", [write_padded_zarr, write_padded_tiff, write_padded_ome_tiff, write_philips_tiff]
)
def test_padded_pyramid_is_read_by_its_spacing(tmp_path, monkeypatch, write_pyramid):
    slide = open_slide(write_pyramid(tmp_path))
    expected = np.asarray(Image.fromarray(RGB).reduce(4))
    assert [slide.info.get_downsample(level) for level in range(3)] == [1, 2, 4]
    assert slide.info.levels == ((640, 384), (320, 192), (160, 96))
    assert np.array_equal(slide.read_at_level0_origin((400, 200), 2, Size(50, 40)).rgb, expected[50:90, 100:150])
    monkeypatch.setattr(thumbnail, "ALWAYS_LEVEL_0_PIXELS", 0)
    assert np.array_equal(thumbnail.create_thumbnail(slide, 4).rgb, expected)


def test_philips_downsample_is_exact_where_level_size_is_rounded(tmp_path):
    assert open_slide(write_philips_tiff(tmp_path, (1, 4, 256))).info.stated_downsamples == (1, 4, 256)


@pytest.mark.parametrize(
    ("level_size", "spacing", "expected"),
    [
        ((2560, 2048), 4.0, None),  # The exact size.
        ((2559, 2049), 4.008, None),  # A rounded size and a rounded spacing.
        ((2560, 2048), 1.0, None),  # Level 0's spacing, repeated.
        ((2560, 2048), 2.0, None),  # An assumed factor of 2.
        ((2560, 2048), 16.0, None),  # More excess than padding explains.
        ((2600, 2080), 4.0, None),  # Not whole tiles.
        ((2560, 2048), None, None),
        ((1536, 1024), 8.03, (1, 8)),
        ((1270, 1020), 8.0, (1, 8)),  # Only level 0 is padded.
    ],
)
def test_stated_downsamples_are_set_only_for_padding(level_size, spacing, expected):
    info = SlideInfo("tiff", (Size(10240, 8192), Size(*level_size)))
    level1_spacing = None if spacing is None else (spacing, spacing)
    result = remove_level_padding(info, [(1, 1), level1_spacing], Size(512, 512))
    assert result.stated_downsamples == expected


@pytest.mark.slow
def test_ngff_0_6_from_ome_zarr_py_keeps_pixels_mpp_and_levels(tmp_path):
    from ome_zarr.classes.image import OMEZarrImage, OMEZarrMultiscale

    units = dict.fromkeys("yx", "nanometer")
    image = OMEZarrImage(PLANES, axes=list("cyx"), scale={"c": 1, "y": 500, "x": 250}, axes_units=units)
    OMEZarrMultiscale(image, scale_factors=[2]).to_ome_zarr(str(tmp_path / "a.zarr"), version="0.6")
    slide = open_slide(tmp_path / "a.zarr")
    assert np.array_equal(read_level0(slide), RGB)
    assert slide.mpp == (0.25, 0.5)
    assert slide.info.levels == ((640, 384), (320, 192))


SCALE = {"type": "scale", "scale": [1, 0.5, 0.25]}
SEQUENCE = {"type": "sequence", "transformations": [SCALE, {"type": "translation", "translation": [0, 7, 7]}]}


@pytest.mark.parametrize(
    ("transform", "unit", "expected_mpp"),
    [
        (SCALE, "micrometer", (0.25, 0.5)),
        (SEQUENCE, "micrometer", (0.25, 0.5)),
        ({"type": "identity"}, None, (2, 2)),
        ({"type": "scale", "path": "scale_array"}, "micrometer", None),
    ],
)
def test_ngff_0_6_pixel_size_comes_from_the_datasets_coordinate_system(tmp_path, transform, unit, expected_mpp):
    to_stage = {"type": "scale", "scale": [1, 0.002, 0.002], "input": {"name": "image"}, "output": {"name": "stage"}}
    to_image = transform | {"input": {"path": "0"}, "output": {"name": "image"}}
    multiscale = {
        "coordinateSystems": [
            {"name": "stage", "axes": create_axes("millimeter")},
            {"name": "image", "axes": create_axes(unit)},
        ],
        "datasets": [{"path": "0", "coordinateTransformations": [to_image]}],
        "coordinateTransformations": [to_stage],
    }
    slide = open_slide(write_zarr(tmp_path / "a.zarr", [PLANES], multiscale, version="0.6"))
    assert np.array_equal(read_level0(slide), RGB)
    assert slide.mpp == expected_mpp


@pytest.mark.parametrize("compression", ["jpeg", "webp"])
@pytest.mark.parametrize("vendor", ["Motic V1.0.0\r\n", "Other Scanner 2 "])
def test_svs_from_another_vendor_keeps_mpp_and_objective_power(tmp_path, vendor, compression):
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as writer:
        description = f"{vendor}640x384 [128x128] Q = 75|AppMag = 40|MPP = 0,2612|Barcode = 7"
        resolution = {"resolution": (10000, 10000), "resolutionunit": "centimeter"}
        writer.write(RGB, description=description, compression=compression, **resolution, **TILED)
        writer.write(RGB[::8, ::8], description=f"{vendor}640x384 -> 80x48", metadata=None)
        writer.write(RGB[::2, ::2], description=f"{vendor}640x384 -> 320x192", compression=compression, **TILED)
        writer.write(RGB[:90, :70], description=f"{vendor}label 70x90", metadata=None)
    slide = open_slide(path)
    assert slide.mpp == (0.2612, 0.2612)
    assert slide.info.objective_power == 40
    assert list_scene_sizes(str(path)) == [(640, 384)]


def write_bif(path, direction):
    """Write a Ventana file of two tiles, with one joint."""
    stitch_xml = (
        '<EncodeInfo><SlideStitchInfo><ImageInfo AOIScanned="1" Width="128" Height="128" NumRows="1" NumCols="2" '
        f'Pos-X="0" Pos-Y="0"><TileJointInfo Direction="{direction}" Tile1="1" Tile2="2" OverlapX="0" OverlapY="0" '
        'Confidence="99"/></ImageInfo></SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin>'
        "</EncodeInfo>"
    )
    pages = [("Label Image", '<iScan Magnification="20" ScanRes="0.5"/>'), ("level=0 mag=20", stitch_xml)]
    with tifffile.TiffWriter(path) as writer:
        for description, xml in pages:
            writer.write(
                RGB[:128, :256], description=description, extratags=[(700, 1, len(xml), xml.encode())], **TILED
            )
    return path


def test_intact_vendor_tiff_that_openslide_rejects_is_unsupported_unless_truncated(tmp_path):
    path = write_bif(tmp_path / "a.bif", "LEFT")
    with pytest.raises(UnsupportedInputError, match=r'cannot read this kind of ventana file .*"LEFT".* Convert it'):
        open_slide(path)
    os.truncate(path, path.stat().st_size - 1000)
    with pytest.raises(DamagedFileError, match="damaged or incomplete"):
        open_slide(path)


def write_qptiff(path, pages):
    with tifffile.TiffWriter(path) as writer:
        for name, samples in pages:
            description = f"<PerkinElmer-QPI-ImageDescription><Name>{name}</Name></PerkinElmer-QPI-ImageDescription>"
            writer.write(samples, description=description, software="PerkinElmer-QPI", **TILED)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("channel_count", [1, 3, 5])
def test_fluorescence_qptiff_is_rejected(tmp_path, channel_count):
    path = write_qptiff(tmp_path / "a.qptiff", [(f"CD{index}", PLANES[0]) for index in range(channel_count)])
    result = run_cli("normalize", path, "-o", tmp_path / "a.zarr")
    assert result.returncode == 1
    assert "this is a fluorescence image: it is a QPTIFF" in result.stderr
    assert not (tmp_path / "a.zarr").exists()


def test_bright_field_qptiff_is_read(tmp_path):
    assert np.array_equal(read_level0(open_slide(write_qptiff(tmp_path / "a.qptiff", [("", RGB)]))), RGB)


def write_ome_tiff(path, channels):
    tifffile.imwrite(path, PLANES, photometric="minisblack", metadata={"axes": "CYX", "Channel": channels})
    return path


@pytest.mark.parametrize(
    ("channels", "evidence"),
    [
        ({"Name": ["Red", "Green", "Blue"], "ContrastMethod": ["Fluorescence"] * 3}, "ContrastMethod"),
        ({"IlluminationType": ["Epifluorescence"] * 3}, "IlluminationType"),
        ({"AcquisitionMode": ["LaserScanningConfocalMicroscopy"] * 3}, "AcquisitionMode"),
        ({"Fluor": ["a", "b", "c"]}, "Fluor"),
        ({"EmissionWavelength": [461.0, 519.0, 670.0]}, "EmissionWavelength"),
        ({"Name": ["CD8", "Ki67_AF647", "CD3"]}, "named AF647"),
    ],
)
def test_fluorescence_ome_tiff_is_rejected(tmp_path, channels, evidence):
    with pytest.raises(UnsupportedInputError, match=f"this is a fluorescence image: .*{evidence}"):
        open_slide(write_ome_tiff(tmp_path / "a.ome.tif", channels))


@pytest.mark.parametrize(
    "channels",
    [
        {"Name": ["Red", "Green", "Blue"], "EmissionWavelength": [620.0, 530.0, 460.0]},
        {"Fluor": ["TL Brightfield"] * 3, "IlluminationType": ["Epifluorescence"] * 3},
        {"IlluminationType": ["Transmitted"] * 3, "EmissionWavelength": [620.0, 530.0, 460.0]},
        {"Name": ["microscopy 3", "opalescent", "Channel 2"]},
    ],
)
def test_bright_field_ome_tiff_is_not_classified_as_fluorescence(tmp_path, channels):
    assert np.array_equal(read_level0(open_slide(write_ome_tiff(tmp_path / "a.ome.tif", channels))), RGB)


def test_fluorescence_ome_zarr_is_rejected(tmp_path):
    multiscale = {"axes": create_axes("micrometer"), "datasets": [{"path": "0"}]}
    colors = {"DAPI": "0000FF", "CD3": "00FF00", "CD8": "FF0000"}
    omero = {"channels": [{"label": label, "color": color} for label, color in colors.items()]}
    with pytest.raises(UnsupportedInputError, match="this is a fluorescence image: a channel is named DAPI"):
        open_slide(write_zarr(tmp_path / "a.zarr", [PLANES], multiscale, omero=omero))

    path = write_zarr(tmp_path / "b.zarr", [PLANES], multiscale)
    (path / "OME").mkdir()
    xml = '<OME xmlns="o"><Image><Pixels><Channel ContrastMethod="Fluorescence"/></Pixels></Image></OME>'
    (path / "OME/METADATA.ome.xml").write_text(xml)
    with pytest.raises(UnsupportedInputError, match="ContrastMethod is Fluorescence"):
        open_slide(path)

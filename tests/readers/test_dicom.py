"""DICOM series: the color space of each instance, frame layouts, padded levels and unsupported variants."""

import io
import os
import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
from helpers.slides import create_tissue_image
from PIL import Image
from pydicom import uid

import wsinorm
from wsinorm._utils.geometry import Region
from wsinorm.errors import DamagedFileError, InputError, UnsupportedInputError
from wsinorm.io.readers import thumbnail
from wsinorm.io.readers.registry import open_slide

TILE_SIZE = 128
RGB = create_tissue_image(512, 384)


def encode_jpeg(tile, **options):
    buffer = io.BytesIO()
    Image.fromarray(tile).save(buffer, "JPEG", quality=98, **options)
    return buffer.getvalue()


def encode_ycbcr_jpeg2000(tile):
    ycbcr = np.asarray(Image.fromarray(tile).convert("YCbCr"))
    return imagecodecs.jpeg2k_encode(ycbcr, 0, codecformat="j2k", mct=False)


#: The transfer syntax, PhotometricInterpretation and frame encoder of each kind of instance.
CODINGS = {
    "jpeg": (uid.JPEGBaseline8Bit, "YBR_FULL_422", lambda tile: encode_jpeg(tile, subsampling=1)),
    "rgb-jpeg": (uid.JPEGBaseline8Bit, "RGB", lambda tile: encode_jpeg(tile, keep_rgb=True)),
    "ycbcr-420-tagged-rgb": (uid.JPEGBaseline8Bit, "RGB", lambda tile: encode_jpeg(tile, subsampling=2)),
    "ycbcr-444-tagged-rgb": (uid.JPEGBaseline8Bit, "RGB", lambda tile: encode_jpeg(tile, subsampling=0)),
    "rgb-tagged-ycbcr": (uid.JPEGBaseline8Bit, "YBR_FULL_422", lambda tile: encode_jpeg(tile, keep_rgb=True)),
    "ybr-ict": (uid.JPEG2000, "YBR_ICT", encode_ycbcr_jpeg2000),
    "rgb-jpeg2000": (uid.JPEG2000, "RGB", lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=False)),
}


def create_dataset(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def pad_to_tiles(rgb):
    padding = ((0, -rgb.shape[0] % TILE_SIZE), (0, -rgb.shape[1] % TILE_SIZE), (0, 0))
    return np.pad(rgb, padding, constant_values=240)


def downsample_image(rgb, factor):
    return np.asarray(Image.fromarray(rgb).reduce(factor))


def write_instance(path, rgb, coding, tile_indices=None, sparse=False, fragment_count=1, mpp=0.5, **attributes):
    """Write the tiles of `rgb` that have the row-major `tile_indices`. An attribute of None is omitted."""
    syntax, photometric, encode = CODINGS[coding]
    padded = pad_to_tiles(rgb)
    origins = [(x, y) for y in range(0, rgb.shape[0], TILE_SIZE) for x in range(0, rgb.shape[1], TILE_SIZE)]
    if tile_indices is not None:
        origins = [origins[index] for index in tile_indices]
    frames = [encode(padded[y : y + TILE_SIZE, x : x + TILE_SIZE].copy()) for x, y in origins]
    measures = create_dataset(PixelSpacing=[f"{mpp / 1000:.6g}"] * 2)
    defaults = {
        "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": "1.2.3",
        "Modality": "SM",
        "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        "DimensionOrganizationType": "TILED_SPARSE" if sparse else "TILED_FULL",
        "TotalPixelMatrixColumns": rgb.shape[1],
        "TotalPixelMatrixRows": rgb.shape[0],
        "Columns": TILE_SIZE,
        "Rows": TILE_SIZE,
        "NumberOfFrames": len(frames),
        "PhotometricInterpretation": photometric,
        "SamplesPerPixel": 3,
        "PlanarConfiguration": 0,
        "PixelRepresentation": 0,
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
        "SharedFunctionalGroupsSequence": [create_dataset(PixelMeasuresSequence=[measures])],
        "PixelData": pydicom.encaps.encapsulate(frames, fragment_count),
    }
    dataset = create_dataset(
        **{keyword: value for keyword, value in (defaults | attributes).items() if value is not None}
    )
    if sparse:
        positions = [
            create_dataset(ColumnPositionInTotalImagePixelMatrix=x + 1, RowPositionInTotalImagePixelMatrix=y + 1)
            for x, y in origins
        ]
        dataset.PerFrameFunctionalGroupsSequence = [
            create_dataset(PlanePositionSlideSequence=[position]) for position in positions
        ]
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)


def write_concatenation(directory, codings, sparse=False):
    """Write RGB as three instances, whose file names are not in frame order."""
    parts = zip("cab", codings, (range(5), range(5, 7), range(7, 12)), strict=True)
    for number, (name, coding, tile_indices) in enumerate(parts, 1):
        write_instance(
            directory / f"{name}.dcm",
            RGB,
            coding,
            tile_indices,
            sparse,
            ConcatenationUID="1.2.3.9",
            InConcatenationNumber=number,
            InConcatenationTotalNumber=3,
            ConcatenationFrameOffsetNumber=tile_indices[0],
        )


def assert_same_colors(actual, expected):
    """Check the mean absolute error, which is below 5 for lossy compression and above 30 for a wrong color space."""
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() < 5


@pytest.mark.slow
@pytest.mark.parametrize("level0_coding", CODINGS)
@pytest.mark.parametrize("other_coding", ["jpeg", "ybr-ict", "ycbcr-444-tagged-rgb"])
def test_each_level_has_its_own_color_space(tmp_path, level0_coding, other_coding):
    level1 = downsample_image(RGB, 2)
    thumbnail_type = ["DERIVED", "PRIMARY", "THUMBNAIL", "RESAMPLED"]
    write_instance(tmp_path / "a.dcm", downsample_image(RGB, 4), other_coding, ImageType=thumbnail_type)
    write_instance(tmp_path / "b.dcm", level1, other_coding, mpp=1)
    write_instance(tmp_path / "c.dcm", RGB, level0_coding)
    slide = open_slide(tmp_path)
    assert slide.info.stated_downsamples is None
    for level, expected in enumerate((RGB, level1)):
        size = slide.info.levels[level]
        assert_same_colors(slide.read(size.region, level).rgb, expected)
        assert_same_colors(slide.read_at_level0_origin((0, 0), level, size).rgb, expected)


@pytest.mark.parametrize("coding", ["jpeg", "ybr-ict", "ycbcr-420-tagged-rgb"])
@pytest.mark.parametrize("organization", ["TILED_SPARSE", None])
def test_sparse_frames_are_placed_by_position(tmp_path, coding, organization):
    tile_indices = [11, 3, 0, 7, 1, 2, 10, 9, 4, 8, 6]
    write_instance(tmp_path / "a.dcm", RGB, coding, tile_indices, sparse=True, DimensionOrganizationType=organization)
    rgb, alpha = open_slide(tmp_path).read(Region(0, 0, 512, 384))
    is_scanned = np.ones((384, 512), bool)
    is_scanned[128:256, 128:256] = False
    assert np.array_equal(alpha > 0, is_scanned)
    assert_same_colors(rgb[is_scanned], RGB[is_scanned])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("codings", [["ybr-ict"] * 3, ["jpeg"] * 3, ["jpeg", "ycbcr-444-tagged-rgb", "rgb-jpeg"]])
def test_concatenation_is_read_in_frame_order(tmp_path, codings, sparse):
    write_concatenation(tmp_path, codings, sparse)
    shutil.copy(tmp_path / "a.dcm", tmp_path / "duplicate.dcm")
    assert_same_colors(open_slide(tmp_path).read(Region(0, 0, 512, 384)).rgb, RGB)


@pytest.mark.parametrize("coding", ["ybr-ict", "ycbcr-420-tagged-rgb"])
def test_frames_split_into_fragments_are_joined(tmp_path, coding):
    write_instance(tmp_path / "a.dcm", RGB, coding, fragment_count=3)
    assert_same_colors(open_slide(tmp_path).read(Region(0, 0, 512, 384)).rgb, RGB)


@pytest.mark.parametrize("missing_names", ["a", "b", "ab"])
def test_concatenation_with_missing_instance_is_incomplete(tmp_path, missing_names):
    write_concatenation(tmp_path, ["ybr-ict"] * 3)
    for name in missing_names:
        os.remove(tmp_path / f"{name}.dcm")
    with pytest.raises(DamagedFileError, match="incomplete"):
        open_slide(tmp_path)


@pytest.mark.parametrize("attributes", [{}, {"ImageType": None}])
@pytest.mark.parametrize("coding", ["jpeg", "ybr-ict"])
def test_truncated_instance_is_damaged(tmp_path, coding, attributes):
    path = tmp_path / "a.dcm"
    write_instance(path, RGB, coding, **attributes)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match="damaged"):
        open_slide(path).read(Region(0, 0, 512, 384))


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImageType": None},
        {"ImageType": ["ORIGINAL", "PRIMARY"]},
        {"PlanarConfiguration": None},
        {"TotalPixelMatrixColumns": None},
        {"PhotometricInterpretation": "YBR_FULL"},
    ],
)
def test_intact_instance_that_openslide_rejects_is_unsupported(tmp_path, attributes):
    write_instance(tmp_path / "a.dcm", RGB, "jpeg", **attributes)
    with pytest.raises(UnsupportedInputError, match=r"cannot read this kind of dicom file .* Convert it") as raised:
        open_slide(tmp_path)
    assert "damaged" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("sparse", [False, True])
def test_padded_levels_take_their_downsamples_from_pixel_spacing(tmp_path, monkeypatch, sparse):
    """Level 2 is 256 px wide, so the ratio of the sizes is also an integer, but 3 instead of 4."""
    rgb = np.full((768, 768, 3), 240, np.uint8)
    rgb[512:768, 384:640] = RGB[:256, :256]
    source = tmp_path / "source"
    source.mkdir()
    for factor, mpp in ((1, 0.2263), (2, 0.4545), (4, 0.9091)):
        level = pad_to_tiles(downsample_image(rgb, factor))
        write_instance(source / f"{factor}.dcm", level, "rgb-jpeg2000", sparse=sparse, mpp=mpp)
    expected = downsample_image(rgb, 4)

    slide = open_slide(source)
    assert slide.info.stated_downsamples == (1, 2, 4)
    assert np.array_equal(slide.read_at_level0_origin((384, 512), 2, (64, 64)).rgb, expected[128:, 96:160])
    monkeypatch.setattr(thumbnail, "ALWAYS_LEVEL_0_PIXELS", 0)
    assert np.array_equal(thumbnail.create_thumbnail(slide, 4).rgb, expected)
    assert open_slide(source, mpp=1).info.stated_downsamples is None

    with wsinorm.open(source) as normalized:
        assert normalized.level_downsamples == (1, 2, 4)
        assert normalized.level_dimensions == ((768, 768), (384, 384), (192, 192))
    wsinorm.normalize_slide(source, tmp_path / "a.svs")
    assert open_slide(tmp_path / "a.svs").info.levels == ((768, 768), (384, 384), (192, 192))

"""Other libraries read an output as they read its source."""

import runpy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import openslide
import pytest
import tifffile
import xmlschema
from distributed import Client
from helpers.slides import compute_expected_downsample, create_tissue_image, read_output_levels, write_slide
from skimage.color import rgb2lab

import wsinorm

matrix = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "scripts/readers/matrix.py"))
APERIO_DESCRIPTION = "Aperio Image Library\n|AppMag = 20|MPP = 0.499"
NO_OBJECTIVE = ["no objective"]
#: What each reader cannot find in each format, because the format has no such field or the reader ignores it.
KNOWN_DEFECTS = {
    "OpenSlide": {"svs": [], "ome.tiff": ["no levels", *NO_OBJECTIVE], "tiff": NO_OBJECTIVE},
    "tifffile": {"svs": [], "ome.tiff": [], "tiff": NO_OBJECTIVE},
    "tiffslide": {"svs": [], "ome.tiff": NO_OBJECTIVE, "tiff": NO_OBJECTIVE},
    "libvips": dict.fromkeys(matrix.TIFF_FORMATS, NO_OBJECTIVE),
    "MONAI": {"svs": [], "tiff": NO_OBJECTIVE},
    "ome-zarr": {"zarr": NO_OBJECTIVE},
}
#: Zarr is always lossless, and rejects `quality`.
READER_CASES = [
    pytest.param(reader_name, format_name, options, marks=[pytest.mark.adapter] if reader_name == "MONAI" else [])
    for reader_name, formats in KNOWN_DEFECTS.items()
    for format_name in formats
    for options in ([{}] if format_name == "zarr" else [{}, {"quality": 95}])
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path, expected_patches = matrix.write_source(tmp_path_factory.mktemp("source"))
    return SimpleNamespace(path=path, expected_patches=expected_patches)


@pytest.mark.slow
@pytest.mark.parametrize(("reader_name", "format_name", "options"), READER_CASES, ids=str)
def test_reader_finds_size_levels_scale_and_color(source, reader_name, format_name, options):
    reader = matrix.READERS[reader_name]
    pytest.importorskip(reader.module_name)
    output_path = Path(source.path).with_name(f"{options.get('quality', 'default')}.{format_name}")
    wsinorm.normalize_slide(source.path, output_path, chunk_size=512, **options)
    defects = matrix.find_defects(reader.read(str(output_path)), source.expected_patches)
    assert set(defects) <= set(KNOWN_DEFECTS[reader_name][format_name])


@pytest.mark.adapter
def test_tiatoolbox_adapter_reads_normalized_slide(source):
    pytest.importorskip("tiatoolbox")
    from wsinorm.tiatoolbox import Reader

    reader = Reader(wsinorm.open(source.path))
    assert matrix.find_defects(matrix.query_tiatoolbox_api(reader), source.expected_patches) == []
    assert not reader.input_path.exists()


@pytest.mark.adapter
def test_monai_dataset_reads_normalized_slide(source):
    monai_data = pytest.importorskip("monai.data")
    from wsinorm.monai import Reader

    assert matrix.find_defects(matrix.query_monai_api(Reader(), source.path), source.expected_patches) == []
    reader = Reader(partial(wsinorm.open, reference="dark"))
    sample = {"image": source.path, "location": (64, 128)}
    [item] = monai_data.PatchWSIDataset(
        [sample], patch_size=32, reader=reader, include_label=False, center_location=False
    )
    expected = wsinorm.open(source.path, "dark").read_array((128, 64), 0, (32, 32))
    assert np.array_equal(item["image"].permute(1, 2, 0), expected)


@pytest.mark.parametrize(
    ("source_sizes", "expected_sizes"),
    [
        ([(1101, 803), (275, 200)], None),
        ([(1101, 803), (551, 402), (137, 100)], None),
        ([(1101, 803)], None),
        ([(1101, 803), (367, 267)], [(1101, 803), (275, 200), (68, 50)]),
    ],
)
def test_svs_has_source_levels_or_steps_of_4(tmp_path, source_sizes, expected_sizes):
    image = create_tissue_image(1101, 803)
    with tifffile.TiffWriter(tmp_path / "in.svs") as writer:
        for width, height in source_sizes:
            writer.write(image[:height, :width], tile=(64, 64), description=APERIO_DESCRIPTION, metadata=None)
    wsinorm.normalize_slide(tmp_path / "in.svs", tmp_path / "a.svs", lossless=True, chunk_size=128)

    output = openslide.OpenSlide(tmp_path / "a.svs")
    assert list(output.level_dimensions) == (expected_sizes or source_sizes)
    assert output.properties["openslide.vendor"] == "aperio"
    assert output.properties["openslide.objective-power"] == "20"
    assert float(output.properties["openslide.mpp-x"]) == 0.499

    pyramid = [wsinorm.normalize(image)]
    for level, (width, height) in enumerate(output.level_dimensions):
        while 2 ** len(pyramid) <= round(output.level_downsamples[level]):
            pyramid.append(compute_expected_downsample(pyramid[-1]))
        actual = output.read_region((0, 0), level, (width, height)).convert("RGB")
        assert np.array_equal(actual, pyramid[-1][:height, :width])

    thumbnail = output.associated_images["thumbnail"].convert("RGB")
    assert thumbnail.width < output.level_dimensions[-1][0]
    assert np.mean(thumbnail, axis=(0, 1)) == pytest.approx(pyramid[0].mean(axis=(0, 1)), abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["svs", "ome.tiff"])
def test_repair_on_cluster_restores_identical_file(tmp_path, format_name):
    image = create_tissue_image(1100, 800)
    slide_path = write_slide(tmp_path / "in.svs", image, levels=3, description=APERIO_DESCRIPTION)
    output_path = tmp_path / f"a.{format_name}"
    wsinorm.normalize_slide(slide_path, output_path, chunk_size=64)
    original_bytes = output_path.read_bytes()
    middle = len(original_bytes) // 2
    output_path.write_bytes(original_bytes[:middle] + bytes(50) + original_bytes[middle + 50 :])
    assert wsinorm.verify(output_path).damaged
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        wsinorm.normalize_slide(slide_path, output_path, chunk_size=64)
    assert output_path.read_bytes() == original_bytes


def test_ome_tiff_has_valid_ome_xml(tmp_path):
    [schema_path] = Path(find_spec("ome_types").origin).parent.glob("ome-2016-06.xsd")
    slide_path = write_slide(tmp_path / "in.svs", create_tissue_image(), description=APERIO_DESCRIPTION)
    wsinorm.normalize_slide(slide_path, tmp_path / "a.ome.tiff", chunk_size=256)
    with tifffile.TiffFile(tmp_path / "a.ome.tiff") as tiff:
        assert len(tiff.pages) == 1
        assert len(tiff.pages.first.subifds) == 2
        ome = ElementTree.fromstring(tiff.ome_metadata)
    xmlschema.XMLSchema(schema_path, allow="local").validate(ome)
    assert ome.find(".//{*}Pixels").get("PhysicalSizeX") == "0.499"
    assert float(ome.find(".//{*}Objective").get("NominalMagnification")) == 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["skin-jpeg.svs", "frozen-jpeg2000.svs", "skin-dicom", "breast-placeholder-mpp.tiff"])
def test_default_jpeg_preserves_colors_of_real_tissue(data, tmp_path, name):
    def normalize_to_lab(output_name):
        wsinorm.normalize_slide(data / "slides" / name, tmp_path / output_name)
        return rgb2lab(read_output_levels(tmp_path / output_name)[0][::3, ::3])

    lossless_lab = normalize_to_lab("a.zarr")
    jpeg_lab = normalize_to_lab("a.svs")
    is_tissue = lossless_lab[..., 0] < 85
    assert np.linalg.norm(jpeg_lab - lossless_lab, axis=-1)[is_tissue].mean() < 3

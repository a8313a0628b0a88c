"""Parsing any file content gives a result or a WsinormError, within a time limit and a memory limit."""

import json
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
import tifffile
from helpers.slides import create_tissue_image
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wsinorm
from wsinorm import WsinormError
from wsinorm._utils.geometry import Region
from wsinorm.classify import Model
from wsinorm.cli.info import describe_path
from wsinorm.io import model_io
from wsinorm.io.manifest import read_manifest
from wsinorm.io.readers.ome import parse_ome_images
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.readers.slide import PLAUSIBLE_MPP
from wsinorm.learned import apply_model, load_model
from wsinorm.methods.profile import Profile

resource = pytest.importorskip("resource")

DATA_DIRECTORY = Path(__file__).parent / "data/0.1.0"
IMAGE = create_tissue_image(96, 80)
TIMEOUT_SECONDS = 120
MAX_ADDITIONAL_BYTES = 2 << 30

fuzz_settings = settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
json_scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from([0, -1, 10**400])
)
json_values = st.recursive(
    json_scalars, lambda children: st.lists(children, max_size=4) | st.dictionaries(st.text(max_size=3), children)
)
manifest_tokens = st.sampled_from([*'",;\t\n\r\0 ~/\\\ufeff', "path", "name", "a.svs", "s3://"]) | st.text(max_size=3)
xml_attribute_values = st.text(st.characters(categories=["L", "N", "P"], exclude_characters='"&<'), max_size=6)


@contextmanager
def apply_resource_limits():
    """Run the body under the time and memory limits, and suppress a WsinormError that it raises."""

    def raise_timeout(signal_number, frame):
        raise TimeoutError

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_ADDITIONAL_BYTES, hard_limit))
    signal.alarm(TIMEOUT_SECONDS)
    try:
        with suppress(WsinormError):
            yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous_handler)
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))


@st.composite
def mutate(draw, document):
    """Draw a copy of `document` with one element, at any depth, removed or replaced."""
    if not isinstance(document, dict | list) or not document:
        return draw(json_values)
    copy = document.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    match draw(st.integers(0, 5)):
        case 0:
            del copy[key]
        case 1:
            copy[key] = draw(json_values)
        case _:
            copy[key] = draw(mutate(copy[key]))
    return copy


def corrupt_json_file(path, data):
    document = json.loads(path.read_text())
    path.write_text(json.dumps(data.draw(mutate(document))))


@pytest.mark.slow
@fuzz_settings
@given(st.lists(manifest_tokens), st.data())
def test_random_manifest_is_parsed_or_rejected(tmp_path, tokens, data):
    header = data.draw(st.sampled_from(["path,name\n", "path\n", ""]))
    encoding = data.draw(st.sampled_from(["utf-8", "utf-16"]))
    trailing_bytes = data.draw(st.just(b"") | st.binary(max_size=2))
    path = tmp_path / "m.csv"
    path.write_bytes((header + "".join(tokens)).encode(encoding) + trailing_bytes)
    with apply_resource_limits():
        assert all(item.path for item in read_manifest(path))


@pytest.mark.parametrize("version", [1, 2])
@fuzz_settings
@given(data=st.data())
def test_mutated_profile_is_usable_or_rejected(version, data):
    document = json.loads((DATA_DIRECTORY / "profile-1.json").read_text())
    if version == 2:
        document = Profile.from_dict(document).to_dict()
    document = data.draw(mutate(document))
    with apply_resource_limits():
        profile = Profile.from_dict(document)
        assert wsinorm.normalize(IMAGE, source=profile).shape == IMAGE.shape


@pytest.mark.slow
@fuzz_settings
@given(st.data())
def test_mutated_output_metadata_is_read_or_rejected(tmp_path, data):
    output_path = tmp_path / "a.zarr"
    shutil.copytree(DATA_DIRECTORY / "sharded.zarr", output_path, dirs_exist_ok=True)
    corrupt_json_file(output_path / "wsinorm/record.json", data)
    with apply_resource_limits():
        assert describe_path(str(output_path), None)["kind"] == "output"
    with apply_resource_limits():
        wsinorm.verify(output_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classifier-1.model", "table.model"])
@fuzz_settings
@given(data=st.data())
def test_mutated_model_is_usable_or_rejected(tmp_path, name, data):
    """The model is saved with a valid checksum, so that the mutation reaches the code after that check."""
    kind, header, arrays = model_io.load_model(DATA_DIRECTORY / name)
    if data.draw(st.booleans()):
        header = data.draw(mutate(header))
    else:
        key = data.draw(st.sampled_from(sorted(arrays)))
        array = arrays[key]
        variants = [array[:-1], array[None], array.astype("u1"), np.full(array.shape, np.nan, "f4")]
        arrays = arrays | {key: variants[data.draw(st.integers(0, len(variants) - 1))]}
    path = tmp_path / name
    model_io.save_model(model_io.ModelFile(kind, header, arrays), path)
    with apply_resource_limits():
        if kind == "classifier":
            assert Model.load(path).checksum
        else:
            assert apply_model(load_model(path), IMAGE).shape == IMAGE.shape


@fuzz_settings
@given(json_values, st.binary(max_size=12))
def test_random_model_container_is_decoded_or_rejected(metadata, trailing_bytes):
    container = safetensors.numpy.save({"a": np.ones(2)}, {"wsinorm": json.dumps(metadata)})
    corrupted = container[: -len(trailing_bytes)] + trailing_bytes
    for content in (container, corrupted):
        with apply_resource_limits():
            model_io.decode_model(content)


@pytest.mark.parametrize(
    "options", [{"tile": (32, 32), "ome": True, "compression": "jpeg"}, {"tile": None, "rowsperstrip": 16}]
)
@fuzz_settings
@given(data=st.data())
def test_tiff_with_mutated_tag_is_read_or_rejected(tmp_path, options, data):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, IMAGE, **options)
    integers = st.integers(0, 300) | st.sampled_from([0, 2**15, 2**16 - 1, 2**31, 2**32 - 1])
    integer_types = (tifffile.DATATYPE.SHORT, tifffile.DATATYPE.LONG)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tag = data.draw(st.sampled_from([tag for tag in tiff.pages[0].tags if tag.dtype in integer_types]))
        values = np.atleast_1d(tag.value).tolist()
        values[data.draw(st.integers(0, len(values) - 1))] = data.draw(integers)
        value_count = data.draw(st.sampled_from([None, None, 1]))
        tag.overwrite(values[:value_count], dtype=tifffile.DATATYPE.LONG)
    with apply_resource_limits():
        assert open_slide(path).read(Region(0, 0, 96, 80)).rgb.shape == (80, 96, 3)


@fuzz_settings
@given(st.floats().map(str) | xml_attribute_values, st.sampled_from(["µm", "nm", "m", "pixel"]) | xml_attribute_values)
def test_random_ome_units_give_plausible_mpp_or_none(length, unit):
    sizes = [f'PhysicalSize{axis}="{length}" PhysicalSize{axis}Unit="{unit}" Size{axis}="{length}"' for axis in "XY"]
    pixels = f'<Pixels {" ".join(sizes)} SignificantBits="{length}"><Channel Color="{length}"/></Pixels>'
    xml = f'<OME xmlns="o"><Objective NominalMagnification="{length}"/><Image>{pixels}</Image></OME>'
    [image] = parse_ome_images(xml)
    assert image.mpp is None or PLAUSIBLE_MPP[0] <= image.mpp[0] <= PLAUSIBLE_MPP[1]


@pytest.mark.slow
@fuzz_settings
@given(st.data())
def test_mutated_ngff_attributes_are_read_or_rejected(tmp_path, data):
    path = tmp_path / "a.zarr"
    shutil.copytree(DATA_DIRECTORY / "cohort/a.zarr", path, dirs_exist_ok=True)
    corrupt_json_file(path / ".zattrs", data)
    with apply_resource_limits():
        assert open_slide(path).read(Region(0, 0, 9, 9)).rgb.shape == (9, 9, 3)

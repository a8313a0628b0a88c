"""Running and distilling networks. The networks are written in ONNX's text format, so their exact output is known."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr
from scipy.interpolate import RegularGridInterpolator
from scipy.ndimage import uniform_filter
from skimage.color import rgb2lab

import wsinorm
from wsinorm import ModelError, WsinormError
from wsinorm.cli import main
from wsinorm.io.model_io import ModelFile, encode_model
from wsinorm.learned import apply_model, distil, load_model
from wsinorm.learned.lut import DistilledModel
from wsinorm.methods.phantom import draw_phantom

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

IMAGE = draw_phantom((611, 397), margin=0).image
MAX_ROUNDING_ERROR = 0.501
DYNAMIC_SHAPE = "n, 3, h, w"
BLUR_GRAPH = "y = AveragePool <kernel_shape = [9, 9], pads = [4, 4, 4, 4]> (x)"
GAMMA_GRAPH = "g = Constant <value = float[3, 1, 1] {1.3, 0.75, 0.8}> ()\n y = Pow(x, g)"
SCALE_GRAPH = "k = Constant <value = float {0.8}> ()\n y = Mul(x, k)"
SUBTRACT_GRAPH = "k = Constant <value = float {9}> ()\n y = Sub(x, k)"
STRIDED_GRAPH = """pooled = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (x)
    k = Constant <value = float[4] {1, 1, 4, 4}> ()
    y = Resize(pooled, , k)"""
INSTANCE_NORM_GRAPH = """scale = Constant <value = float[3] {0.1, 0.15, 0.1}> ()
    bias = Constant <value = float[3] {0.8, 0.6, 0.7}> ()
    y = InstanceNormalization(x, scale, bias)"""


def write_network(directory, graph, shape=DYNAMIC_SHAPE, dtype="float", **metadata):
    signature = f"net ({dtype}[{shape}] x) => ({dtype}[a, b, c, d] y)"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {signature} {{ {graph} }}')
    onnx.helper.set_model_props(model, metadata)
    path = directory / "net.onnx"
    onnx.save(model, path)
    return path


def write_slide(path, image, mpp=0.5):
    tifffile.imwrite(path, image, tile=(128, 128), resolution=(1e4 / mpp, 1e4 / mpp), resolutionunit="centimeter")
    return path


def read_level0(path):
    return np.moveaxis(zarr.open_array(path / "0", mode="r")[:], 0, 2)


def assert_equal_after_rounding(actual, expected):
    assert np.abs(actual - expected).max() < MAX_ROUNDING_ERROR


@pytest.fixture
def slide_path(tmp_path):
    return write_slide(tmp_path / "slide.tiff", IMAGE)


@pytest.mark.parametrize("shape", [DYNAMIC_SHAPE, "1, 3, 128, 128"])
def test_any_chunk_size_matches_one_pass_over_the_image(tmp_path, slide_path, shape):
    model_path = write_network(tmp_path, BLUR_GRAPH, shape)
    results = []
    for chunk_size in (48, 1024):
        output_path = tmp_path / f"{chunk_size}.zarr"
        wsinorm.normalize_slide(slide_path, output_path, model=model_path, chunk_size=chunk_size)
        results.append(read_level0(output_path))
    assert np.array_equal(results[0], results[1])
    assert_equal_after_rounding(results[0], uniform_filter(IMAGE.astype(float), (9, 9, 1), mode="reflect"))


def test_strided_network_has_the_same_grid_in_every_window(tmp_path):
    image = IMAGE[:396, :608]
    block_means = image.reshape(99, 4, 152, 4, 3).mean((1, 3))
    model = load_model(write_network(tmp_path, STRIDED_GRAPH))
    assert_equal_after_rounding(apply_model(model, image), block_means.repeat(4, 0).repeat(4, 1))


@pytest.mark.parametrize(
    ("graph", "options", "expected"),
    [
        (SCALE_GRAPH, {}, IMAGE * 0.8),
        (SCALE_GRAPH, {"shape": "n, h, w, 3"}, IMAGE * 0.8),
        (SCALE_GRAPH, {"range": "-1, 1"}, (IMAGE - 127.5) * 0.8 + 127.5),
        ("y = Tanh(x)", {}, np.tanh(IMAGE / 127.5 - 1) * 127.5 + 127.5),
        (SUBTRACT_GRAPH, {"range": "0,255"}, (IMAGE - 9.0).clip(0)),
        ("y = Identity(x)", {"dtype": "uint8"}, IMAGE),
    ],
)
def test_common_layouts_and_value_ranges_are_supported(tmp_path, graph, options, expected):
    model = load_model(write_network(tmp_path, graph, **options))
    assert_equal_after_rounding(apply_model(model, IMAGE), expected)


def test_external_weights_are_loaded_and_reported_if_missing(tmp_path):
    model = onnx.load(write_network(tmp_path, "y = Mul(x, k)"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0.8]), "k"))
    model_path = tmp_path / "split.onnx"
    onnx.save(model, model_path, save_as_external_data=True, location="split.data", size_threshold=0)
    assert_equal_after_rounding(apply_model(load_model(model_path), IMAGE), IMAGE * 0.8)

    (tmp_path / "split.data").unlink()
    with pytest.raises(ModelError, match=r"split\.data"):
        load_model(model_path)


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (INSTANCE_NORM_GRAPH, {}, "would leave seams"),
        (INSTANCE_NORM_GRAPH, {"shape": "1, 3, 256, 256"}, "would leave seams"),
        (SUBTRACT_GRAPH, {}, "set `range`"),
        ("y = GlobalAveragePool(x)", {}, "must have its input's shape"),
        ("k = Sub(x, x)\n y = Div(k, k)", {}, "not finite"),
        ("y = NoSuchOperator(x)", {}, "NoSuchOperator"),
        (SCALE_GRAPH, {"shape": "n, 1, h, w"}, "RGB image"),
        (SCALE_GRAPH, {"shape": "1, 3, 128, 256"}, "dynamic height and width"),
        (SCALE_GRAPH, {"mpp": "20x"}, "micrometers"),
    ],
)
def test_unsupported_network_is_rejected_before_writing(tmp_path, slide_path, graph, options, message):
    model_path = write_network(tmp_path, graph, **options)
    with pytest.raises(ModelError, match=f"net.onnx: .*{message}"):
        wsinorm.normalize_slide(slide_path, tmp_path / "out.zarr", model=model_path)
    assert not (tmp_path / "out.zarr").exists()


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickle_is_rejected_without_being_executed(tmp_path):
    marker_path = tmp_path / "executed"
    (tmp_path / "net.pt").write_bytes(pickle.dumps(CreatesFileWhenUnpickled(marker_path)))
    with pytest.raises(ModelError, match="Export it to ONNX"):
        load_model(tmp_path / "net.pt")
    assert not marker_path.exists()


def test_damaged_model_prints_a_one_line_error(tmp_path, slide_path, capsys):
    valid_onnx = write_network(tmp_path, BLUR_GRAPH).read_bytes()
    wrong_shape = encode_model(ModelFile("distilled", {}, {"shifts": np.zeros((1, 3))}))
    missing_array = encode_model(ModelFile("network", {}, {}))
    model_path = tmp_path / "damaged"
    for data in (b"", valid_onnx[:-30], b"<html>", wrong_shape, wrong_shape[:-1], missing_array):
        model_path.write_bytes(data)
        assert main(["normalize", str(slide_path), "-o", str(tmp_path / "out.zarr"), "--model", str(model_path)]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert line.startswith(f"wsinorm: {model_path}: ")
        assert line.endswith("again.")


def test_slide_is_resampled_to_the_network_mpp(tmp_path):
    slide_path = write_slide(tmp_path / "slide.tiff", IMAGE[:200, :300], mpp=0.25)
    model_path = write_network(tmp_path, SCALE_GRAPH, mpp="0.5")
    wsinorm.normalize_slide(slide_path, tmp_path / "out.zarr", model=model_path)
    assert read_level0(tmp_path / "out.zarr").shape == (100, 150, 3)


def test_unscanned_pixels_become_white(tmp_path):
    rgba = np.dstack([IMAGE, np.full(IMAGE.shape[:2], 255, np.uint8)])
    rgba[:300, :300] = 0
    network = load_model(write_network(tmp_path, SCALE_GRAPH))
    distilled_model = DistilledModel(np.full((2, 2, 2, 3), -9.0), {})
    for model in (network, distilled_model):
        result = apply_model(model, rgba)
        assert result[:300, :300].min() == 255
        assert np.array_equal(result[300:], apply_model(model, IMAGE)[300:])


def test_distilled_model_interpolation_matches_scipy():
    rng = np.random.default_rng(0)
    shifts = rng.normal(0, 30, (5, 5, 5, 3))
    colors = rng.integers(0, 256, (99, 99, 3), np.uint8)
    interpolator = RegularGridInterpolator([np.linspace(0, 255, 5)] * 3, shifts)
    expected = (colors + interpolator(colors.astype(float))).clip(0, 255)
    assert_equal_after_rounding(apply_model(DistilledModel(shifts, {}), colors), expected)


@pytest.mark.slow
def test_distilled_per_pixel_network_is_accurate_and_runs_without_extras(tmp_path, slide_path):
    summary = distil(write_network(tmp_path, GAMMA_GRAPH, mpp="0.5"), slide_path, tmp_path / "distilled.model")
    assert summary["distance"]["mean"] < 0.3

    test_image = draw_phantom(300, seed=5).image
    write_slide(tmp_path / "test.tiff", test_image, mpp=0.25)
    script = """import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxruntime"]))
import wsinorm
wsinorm.normalize_slide("test.tiff", "out.zarr", model="distilled.model")"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = 255 * (test_image / 255) ** [1.3, 0.75, 0.8]
    assert np.abs(read_level0(tmp_path / "out.zarr") - expected).mean() < 0.5

    ink = np.uint8([[[0, 140, 60]]])
    mapped_ink = apply_model(load_model(tmp_path / "distilled.model"), ink)
    assert np.abs(mapped_ink - ink.astype(int)).max() <= 3


def test_reported_distance_matches_the_difference_between_both_models(tmp_path, slide_path):
    network_path = write_network(tmp_path, BLUR_GRAPH)
    distilled_path = tmp_path / "distilled.model"
    reported_distance = distil(network_path, slide_path, distilled_path)["distance"]["mean"]

    network_lab = rgb2lab(apply_model(load_model(network_path), IMAGE))
    distilled_lab = rgb2lab(apply_model(load_model(distilled_path), IMAGE))
    is_tissue = IMAGE.min(2) < 215
    expected_distance = np.linalg.norm(network_lab - distilled_lab, axis=2)[is_tissue].mean()
    assert reported_distance > 2
    assert reported_distance == pytest.approx(expected_distance, rel=0.15)


def test_network_with_instance_normalization_can_be_distilled(tmp_path, slide_path):
    network_path = write_network(tmp_path, INSTANCE_NORM_GRAPH)
    distilled_path = tmp_path / "distilled.model"
    assert main(["train", str(slide_path), "--network", str(network_path), "--distil", "-o", str(distilled_path)]) == 0
    assert apply_model(load_model(distilled_path), IMAGE).mean((0, 1)) == pytest.approx([204, 153, 178.5], abs=6)


def test_output_of_another_model_requires_overwrite(tmp_path, slide_path):
    wsinorm.normalize_slide(slide_path, tmp_path / "out.zarr", model=write_network(tmp_path, SCALE_GRAPH))
    with pytest.raises(WsinormError, match="overwrite"):
        wsinorm.normalize_slide(slide_path, tmp_path / "out.zarr", model=write_network(tmp_path, GAMMA_GRAPH))

"""The commands `classify train` and `classify apply`, on phantoms with known glands."""

import json
import pickle
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers.slides import read_output_levels, write_slide
from PIL import Image

import wsinorm
from wsinorm.classify import Model, train
from wsinorm.cli import main
from wsinorm.io import model_io
from wsinorm.methods.phantom import draw_phantom

metrics = pytest.importorskip("sklearn.metrics")

#: Options that keep training fast.
TRAINING_OPTIONS = {"superpixel": ("--features", 10), "patch": ("--patches", 600), "cnn": ("--steps", 80)}
CLASSIFIER_NAMES = ["superpixel", "patch", pytest.param("cnn", marks=pytest.mark.slow)]
TEST_PHANTOM = draw_phantom((500, 430), seed=9)


def run_classify(*arguments):
    return main(["classify", *map(str, arguments)])


def run_training(dataset, output_path, *options):
    return run_classify("train", dataset / "images", dataset / "masks", "-o", output_path, *options)


def save_image(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)
    return path


def get_tissue_mask(phantom):
    return phantom.image.min(axis=2) < 200


def compute_auc(probabilities, phantom=TEST_PHANTOM):
    tissue = get_tissue_mask(phantom)
    return metrics.roc_auc_score(phantom.epithelium[tissue][::7], probabilities[tissue][::7])


def apply_to_array(model_path, image, directory, *options):
    """Run `classify apply` on an array, and return the probability map."""
    input_path = save_image(directory / "input.png", image)
    output_path = directory / "map.png"
    assert run_classify("apply", input_path, "--model", model_path, "-o", output_path, "--overwrite", *options) == 0
    return np.asarray(Image.open(output_path))


def draw_ambiguous_image(size):
    """Average three phantoms. The probabilities are then intermediate, so that a seam would be visible."""
    return sum(draw_phantom(size, seed=seed, margin=0.04).image // 3 for seed in (5, 6, 7))


def upsample(array, factor):
    return array.repeat(factor, axis=0).repeat(factor, axis=1)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    for seed in range(3):
        phantom = draw_phantom(384, seed=seed, margin=0.05)
        save_image(directory / "images" / f"core {seed}.png", phantom.image)
        save_image(directory / "masks" / f"core {seed}.png", phantom.epithelium.astype(np.uint8) * 255)
    return directory


@pytest.fixture
def dataset_copy(dataset, tmp_path):
    """A copy of the dataset that a test may modify."""
    for name in ("images", "masks"):
        shutil.copytree(dataset / name, tmp_path / name)
    return tmp_path


@pytest.fixture(scope="module")
def get_model_path(dataset):
    """A function that trains a model once for each combination of options."""

    def train_once(classifier="superpixel", *options):
        if classifier == "cnn":
            pytest.importorskip("torch")
        path = dataset / "_".join(map(str, (classifier, *options, ".model")))
        if not path.exists():
            assert run_training(dataset, path, "--classifier", classifier, *TRAINING_OPTIONS[classifier], *options) == 0
        return path

    return train_once


@pytest.mark.slow
@pytest.mark.parametrize("classifier", CLASSIFIER_NAMES)
def test_trained_model_detects_glands_in_held_out_phantom(get_model_path, tmp_path, classifier):
    probabilities = apply_to_array(get_model_path(classifier), TEST_PHANTOM.image, tmp_path)
    assert probabilities.dtype == np.uint8
    assert probabilities.shape == (430, 500)
    assert compute_auc(probabilities) > 0.95
    assert not probabilities[TEST_PHANTOM.densities.sum(axis=2) == 0].any()


def test_model_from_version_0_1_keeps_its_accuracy(tmp_path):
    """The model was trained like `get_model_path()`, and had an AUC of 0.994 on this phantom."""
    phantom = draw_phantom((500, 430), ((0.58, 0.73, 0.36), (0.12, 0.93, 0.34)), (238, 234, 228), 0.7, seed=9)
    model_path = Path(__file__).parents[1] / "data/0.1.0/classifier-1.model"
    assert compute_auc(apply_to_array(model_path, phantom.image, tmp_path), phantom) > 0.984


@pytest.mark.slow
@pytest.mark.parametrize("classifier", TRAINING_OPTIONS)
def test_small_chunks_produce_no_seams(get_model_path, tmp_path, capsys, classifier):
    """The slide is wider than a small chunk with its halo, so no chunk reads all of it."""
    model_path = get_model_path(classifier, "--source-mpp", 0.5)
    slide = write_slide(tmp_path / "slide.tiff", draw_ambiguous_image((1150, 200)))
    capsys.readouterr()
    for chunk_size in (144, 1024):
        options = ("-o", tmp_path / f"{chunk_size}.zarr", "--chunk-size", chunk_size, "--json")
        assert run_classify("apply", slide, "--model", model_path, *options) == 0

    small_chunk_levels = read_output_levels(tmp_path / "144.zarr")
    expected = read_output_levels(tmp_path / "1024.zarr")[0]
    assert len(small_chunk_levels) > 2
    assert len(np.unique(expected)) > 50
    # The rounding of a matrix product depends on the batch size.
    tolerance = 0 if classifier == "superpixel" else 1
    assert np.abs(small_chunk_levels[0].astype(int) - expected).max() <= tolerance
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["totals"]["classified_pixels"] == second["totals"]["classified_pixels"]
    assert first["epithelial_share"] == pytest.approx(second["epithelial_share"], abs=1e-3)


def test_epithelial_share_is_relative_to_tissue_area(get_model_path, tmp_path, capsys):
    model_path = get_model_path()
    capsys.readouterr()
    apply_to_array(model_path, TEST_PHANTOM.image, tmp_path, "--json")
    expected = TEST_PHANTOM.epithelium[get_tissue_mask(TEST_PHANTOM)].mean()
    assert json.loads(capsys.readouterr().out)["epithelial_share"] == pytest.approx(expected, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("classifier", CLASSIFIER_NAMES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 70)])
def test_tiny_image_produces_map_of_same_shape(get_model_path, tmp_path, classifier, shape):
    image = np.full((*shape, 3), (150, 90, 170), np.uint8)
    assert apply_to_array(get_model_path(classifier, "--method", "none"), image, tmp_path).shape == shape


@pytest.mark.parametrize("background", [(245, 245, 245), (196, 190, 194)])
def test_bright_or_dim_background_is_not_classified(get_model_path, tmp_path, background):
    phantom = draw_phantom(400, background=background, seed=4, margin=0.25)
    probabilities = apply_to_array(get_model_path(), phantom.image, tmp_path)
    assert probabilities.any()
    assert not probabilities[phantom.densities.sum(axis=2) == 0].any()


def test_blank_image_is_reported_as_no_tissue(get_model_path, tmp_path, capsys):
    assert not apply_to_array(get_model_path(), np.full((80, 90, 3), 243, np.uint8), tmp_path).any()
    assert capsys.readouterr().out.endswith("input.png: no tissue\n")


def test_unscanned_pixels_are_not_classified(get_model_path, tmp_path):
    image = np.dstack([TEST_PHANTOM.image, np.full((430, 500), 255, np.uint8)])
    image[:, 300:] = 0
    probabilities = apply_to_array(get_model_path(), image, tmp_path)
    assert probabilities[:, :300].any()
    assert not probabilities[:, 300:].any()


@pytest.mark.slow
def test_apply_uses_the_training_normalization(get_model_path, tmp_path):
    image = draw_phantom((500, 430), ((0.55, 0.76, 0.35), (0.1, 0.95, 0.3)), strength=(1.7, 0.7), seed=9).image
    model = Model.load(get_model_path("patch", "--method", "macenko", "--reference", "dark"))
    assert model.method == "macenko"
    Model(model.classifier, reference=None, mpp=None).save(tmp_path / "unnormalized.model")
    model.save(tmp_path / "normalized.model")

    expected = apply_to_array(tmp_path / "unnormalized.model", wsinorm.normalize(image, model.reference), tmp_path)
    actual = apply_to_array(tmp_path / "normalized.model", image, tmp_path)
    unnormalized = apply_to_array(tmp_path / "unnormalized.model", image, tmp_path)
    assert np.mean(actual == expected) > 0.97
    assert np.mean(actual == unnormalized) < 0.7


def test_apply_resamples_to_the_training_mpp(get_model_path, tmp_path):
    model_path = get_model_path("superpixel", "--source-mpp", 0.5)
    probabilities = apply_to_array(model_path, upsample(TEST_PHANTOM.image, 2), tmp_path, "--source-mpp", 0.25)
    assert probabilities.shape == (430, 500)
    assert compute_auc(probabilities) > 0.95


def test_mpp_known_for_only_model_or_input_requires_option(get_model_path, tmp_path, capsys):
    image_without_mpp = save_image(tmp_path / "a.png", TEST_PHANTOM.image)
    model_with_mpp = get_model_path("superpixel", "--source-mpp", 0.5)
    assert run_classify("apply", image_without_mpp, "--model", model_with_mpp, "-o", tmp_path / "b.png") == 1
    assert "--source-mpp" in capsys.readouterr().err

    slide_with_mpp = write_slide(tmp_path / "a.tiff", TEST_PHANTOM.image)
    arguments = ("apply", slide_with_mpp, "--model", get_model_path(), "-o", tmp_path / "b.zarr")
    assert run_classify(*arguments) == 1
    assert " --mpp" in capsys.readouterr().err
    assert run_classify(*arguments, "--mpp", 0.5) == 0


def test_training_resamples_images_to_a_common_mpp(dataset_copy):
    images = dataset_copy / "images"
    masks = dataset_copy / "masks"
    for index, factor in enumerate((1, 1, 2)):
        phantom = draw_phantom(384, seed=index, margin=0.05)
        dpi = 50800 * factor
        Image.fromarray(upsample(phantom.image, factor)).save(images / f"core {index}.png", dpi=(dpi, dpi))
        save_image(masks / f"core {index}.png", upsample(phantom.epithelium, factor))
    train_patch_model = partial(train, images, masks, "patch", method="none", patches=200)
    mixed_model = train_patch_model()
    assert mixed_model.mpp == pytest.approx(0.5)

    save_image(images / "core 2.png", phantom.image)
    save_image(masks / "core 2.png", phantom.epithelium)
    with pytest.raises(wsinorm.WsinormError, match=r"core 2\.png: its pixel size is unknown"):
        train_patch_model()
    uniform_model = train_patch_model(source_mpp=0.5)
    np.testing.assert_array_equal(mixed_model.classifier.training_features, uniform_model.classifier.training_features)


@pytest.mark.slow
def test_unlabeled_pixels_are_excluded_from_training(dataset_copy):
    """Most of the stroma has the value 7, which counts as epithelium by default."""
    for path in (dataset_copy / "masks").iterdir():
        mask = np.array(Image.open(path))
        right_part = mask[:, 110:]
        right_part[right_part == 0] = 7
        save_image(path, mask)
    model_path = dataset_copy / "output.model"
    stroma = ~TEST_PHANTOM.epithelium & get_tissue_mask(TEST_PHANTOM)

    def compute_false_positive_rate(*options):
        assert run_training(dataset_copy, model_path, "--overwrite", "--method", "none", "--features", 5, *options) == 0
        return np.mean(apply_to_array(model_path, TEST_PHANTOM.image, dataset_copy)[stroma] >= 128)

    assert compute_false_positive_rate() > 0.1
    assert compute_false_positive_rate("--unlabelled", 7) < 0.1


@pytest.mark.parametrize("mode_or_dtype", [bool, np.uint16, "RGB", "P"])
def test_mask_pixel_format_does_not_affect_the_model(dataset_copy, get_model_path, mode_or_dtype):
    for path in (dataset_copy / "masks").iterdir():
        mask = Image.open(path)
        if isinstance(mode_or_dtype, str):
            mask.convert(mode_or_dtype).save(path)
        else:
            save_image(path, np.asarray(mask).astype(mode_or_dtype))
    model_path = dataset_copy / "output.model"
    options = ("--classifier", "patch", *TRAINING_OPTIONS["patch"], "--method", "none")
    assert run_training(dataset_copy, model_path, *options) == 0
    assert model_path.read_bytes() == get_model_path("patch", "--method", "none").read_bytes()


@pytest.mark.parametrize(("classifier", "options"), [("superpixel", {"features": 3}), ("cnn", {"steps": 3})])
def test_same_seed_produces_identical_model(dataset, classifier, options):
    if classifier == "cnn":
        pytest.importorskip("torch")
    arguments = (dataset / "images/core 0.png", dataset / "masks/core 0.png", classifier)
    first = train(*arguments, method="none", seed=4, **options)
    second = train(*arguments, method="none", seed=4, **options)
    assert first.checksum == second.checksum


def fill_masks(directory, value):
    for path in (directory / "masks").iterdir():
        save_image(path, np.full((384, 384), value, np.uint8))


def label_four_pixels(directory):
    fill_masks(directory, 0)
    save_image(directory / "masks/core 0.png", np.pad(np.ones((2, 2), np.uint8), 191))


@pytest.mark.parametrize(
    ("modify_dataset", "options", "message"),
    [
        (lambda root: (root / "masks/core 1.png").unlink(), (), "core 1.png: there is no mask for it"),
        (
            lambda root: save_image(root / "masks/core 1.png", np.eye(9, 8) > 0),
            (),
            "8 x 9 px, but its image is 384 x 384",
        ),
        (lambda root: (root / "masks/core 1.png").write_text("no"), (), "core 1.png: the mask cannot be read"),
        (partial(fill_masks, value=0), (), "a single class, stroma"),
        (partial(fill_masks, value=3), (), "a single class, epithelium"),
        (partial(fill_masks, value=3), ("--unlabelled", 3), "no labeled pixel"),
        (label_four_pixels, (), "0 superpixels"),
        (label_four_pixels, ("--classifier", "patch"), "patches of epithelium"),
        (lambda root: shutil.rmtree(root / "masks"), (), "no such file or directory"),
        (None, ("--unlabelled", 0), "0 is stroma"),
        (None, ("--method", "none", "--reference", "dark"), "would have no effect"),
        (None, ("--method", "magic"), "magic"),
        (None, ("--mpp", 0.5), "Give --source-mpp"),
        (None, ("--mpp", 0.02, "--source-mpp", 0.5), "the maximum is 25 MPx"),
    ],
)
def test_invalid_training_input_fails_with_one_line_error(dataset_copy, capsys, modify_dataset, options, message):
    if modify_dataset:
        modify_dataset(dataset_copy)
    model_path = dataset_copy / "output.model"
    assert run_training(dataset_copy, model_path, *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not model_path.exists()


@pytest.mark.parametrize(
    ("output_name", "options", "message"),
    [("existing.model", (), "--overwrite"), ("masks/core 0.png", ("--overwrite",), "would overwrite the input")],
    ids=["model without overwrite", "input with overwrite"],
)
def test_training_preserves_protected_output_path(dataset_copy, get_model_path, capsys, output_name, options, message):
    shutil.copy(get_model_path(), dataset_copy / "existing.model")
    output_path = dataset_copy / output_name
    original_bytes = output_path.read_bytes()
    assert run_training(dataset_copy, output_path, *options) == 1
    assert message in capsys.readouterr().err
    assert output_path.read_bytes() == original_bytes


def test_output_of_another_model_requires_overwrite(get_model_path, tmp_path, capsys):
    apply_to_array(get_model_path(), TEST_PHANTOM.image, tmp_path)
    options = ("--model", get_model_path("patch"), "-o", tmp_path / "map.png")
    assert run_classify("apply", tmp_path / "input.png", *options) == 1
    assert "--overwrite" in capsys.readouterr().err


class DirectoryCreatingPayload:
    """Creates a directory when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).mkdir, (self.path,)


def test_pickle_file_is_rejected_without_execution(tmp_path):
    model_path = tmp_path / "pickle.model"
    model_path.write_bytes(pickle.dumps(DirectoryCreatingPayload(tmp_path / "executed")))
    with pytest.raises(wsinorm.WsinormError, match="not a wsinorm model"):
        Model.load(model_path)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"features_version": 0}, {}, "another version"),
        ({"classifier": "os"}, {}, "no classifier 'os'"),
        ({"learned": {"features": ["taste: mean (own)"]}}, {}, "damaged"),
        ({"mpp": -1}, {}, "damaged"),
        ({}, {"0.weights": np.ones(3, np.float32)}, "damaged"),
        ({}, {"2.intercept": np.full(1, np.nan, np.float32)}, "not finite"),
    ],
)
def test_inconsistent_model_file_fails_to_load(get_model_path, tmp_path, header, arrays, message):
    valid = model_io.load_model(get_model_path(), "classifier")
    model_path = tmp_path / "invalid.model"
    model_io.save_model(model_io.ModelFile(valid.kind, valid.header | header, valid.arrays | arrays), model_path)
    with pytest.raises(wsinorm.WsinormError, match=message):
        Model.load(model_path)


@pytest.mark.slow
def test_without_torch_superpixel_model_applies_and_cnn_training_names_the_extra(get_model_path, dataset, tmp_path):
    code = "import sys; sys.modules.update(torch=None); from wsinorm.cli import main; sys.exit(main())"

    def run_without_torch(*arguments):
        return subprocess.run([sys.executable, "-c", code, "classify", *arguments], capture_output=True, text=True)

    image_path = dataset / "images/core 0.png"
    assert run_without_torch("apply", image_path, "--model", get_model_path(), "-o", tmp_path / "a.png").returncode == 0
    options = ("-o", tmp_path / "cnn.model", "--classifier", "cnn")
    result = run_without_torch("train", dataset / "images", dataset / "masks", *options)
    assert result.returncode == 1
    assert ".[classify]" in result.stderr


@pytest.fixture(scope="module")
def encoder_names(tmp_path_factory):
    """A pretrained CNN with a bounded receptive field, and a small transformer with global attention."""
    timm = pytest.importorskip("timm")
    pytest.importorskip("torch").manual_seed(0)
    directory = tmp_path_factory.mktemp("vit")
    model_args = {"depth": 1, "img_size": 64}
    network = timm.create_model(
        "vit_tiny_patch16_224", pretrained_cfg_overlay={"input_size": (3, 64, 64)}, **model_args
    )
    timm.models.save_for_hf(network, directory, model_args=model_args, safe_serialization=True)
    return {"resnet": "resnet18.a1_in1k", "vit": f"local-dir:{directory}"}


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "min_auc"), [("resnet", 0.95), ("vit", 0.7)])
def test_encoder_classifier_detects_glands_without_seams(encoder_names, dataset, tmp_path, architecture, min_auc):
    model = train(dataset / "images", dataset / "masks", "encoder", encoder=encoder_names[architecture], steps=120)
    assert (model.classifier.encoder_radius is None) == (architecture == "vit")
    model_path = tmp_path / "encoder.model"
    model.save(model_path)
    assert compute_auc(apply_to_array(model_path, TEST_PHANTOM.image, tmp_path)) > min_auc

    image = draw_ambiguous_image((1500, 200))
    actual = apply_to_array(model_path, image, tmp_path, "--chunk-size", 144)
    expected = apply_to_array(model_path, image, tmp_path, "--chunk-size", 2048)
    assert len(np.unique(expected)) > 50
    assert np.abs(actual.astype(int) - expected).max() <= 1

    model_file = model_io.load_model(model_path)
    assert model_file.header["learned"]["encoder"] == encoder_names[architecture]
    classifier_header = model_file.header["learned"] | {"encoder_sha256": "0" * 64}
    model_io.save_model(model_file._replace(header=model_file.header | {"learned": classifier_header}), model_path)
    with pytest.raises(wsinorm.WsinormError, match="but the model was trained with 000000000000"):
        Model.load(model_path)

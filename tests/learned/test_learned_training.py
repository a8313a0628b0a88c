"""Training networks: convergence, resuming, sampling, labels and argument validation."""

import json

import numpy as np
import pytest
import tifffile
from helpers.colors import compute_delta_e
from PIL import Image
from skimage.metrics import structural_similarity

from wsinorm import OverwriteError, WsinormError
from wsinorm.cli import main
from wsinorm.io.discovery import find_inputs
from wsinorm.io.readers.registry import open_slide
from wsinorm.learned import Training, apply_model, load_model, train, training_data
from wsinorm.learned.training_data import Domain, compute_nucleus_labels, load_mask_labels, sample_tiles
from wsinorm.methods.phantom import draw_phantom

torch = pytest.importorskip("torch")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
from wsinorm.learned import training  # noqa: E402

SOURCE_PHANTOM = draw_phantom(512, seed=0)
REFERENCE_PHANTOM = draw_phantom(512, seed=1)
TEST_PHANTOM = draw_phantom(512, seed=2)


def apply_gamma(image):
    return np.rint(255 * (image / 255) ** [1.3, 0.75, 0.8]).astype(np.uint8)


def compute_dice(predicted, expected):
    return 2 * (predicted & expected).sum() / (predicted.sum() + expected.sum())


def load_tiles(*paths):
    return sample_tiles(find_inputs(paths), open_slide, seed=0)


@pytest.fixture(autouse=True)
def training_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    Image.fromarray(SOURCE_PHANTOM.image).save("source.png", compress_level=0)
    Image.fromarray(apply_gamma(REFERENCE_PHANTOM.image)).save("reference.png", compress_level=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["staingan", "sn-gan", "ast"])
def test_method_learns_a_known_color_shift_from_unpaired_images(method, tmp_path):
    command = f"train source.png --reference reference.png --method {method} -o m.model --steps 250 --batch 2"
    assert main(command.split()) == 0
    image = TEST_PHANTOM.image
    Image.fromarray(image).save("test.png")
    assert main(["normalize", "test.png", "-o", "out.png", "--model", "m.model"]) == 0

    result = np.array(Image.open("out.png"))
    expected = apply_gamma(image)
    assert compute_delta_e(result, expected).mean() < compute_delta_e(image, expected).mean() / 2
    assert structural_similarity(result, image, channel_axis=2) > 0.9
    background_error = result[:9, :9].mean((0, 1)) - expected[:9, :9].mean((0, 1))
    assert np.abs(background_error).max() < 4

    # Cropping moves the windows, so any seams would move too.
    cropped_result = apply_model(load_model("m.model"), image[101:, 77:])
    assert np.abs(cropped_result[3:, 3:] - result[104:, 80:].astype(int)).max() <= 1
    # The model file contains no stack traces.
    assert b"layers.py" not in (tmp_path / "m.model").read_bytes()


@pytest.mark.slow
def test_resumed_training_writes_the_same_file(tmp_path, monkeypatch):
    settings = Training("ast", steps=12, batch=2)
    train("source.png", "reference.png", "uninterrupted.model", settings)

    started_steps = []
    run_step = training.Trainer._run_step

    def run_step_with_one_interrupt(trainer):
        started_steps.append(trainer.step)
        if len(started_steps) == 8:
            raise KeyboardInterrupt
        return run_step(trainer)

    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(training.Trainer, "_run_step", run_step_with_one_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train("source.png", "reference.png", "m.model", settings)
    assert not (tmp_path / "m.model").exists()
    with pytest.raises(OverwriteError, match="other images or settings"):
        train("reference.png", "source.png", "m.model", settings)

    train("source.png", "reference.png", "m.model", settings)
    assert started_steps == [*range(8), *range(7, 12)]
    assert (tmp_path / "m.model").read_bytes() == (tmp_path / "uninterrupted.model").read_bytes()
    assert not (tmp_path / "m.model.checkpoint").exists()


@pytest.mark.slow
def test_distilled_training_reports_slide_mpp_and_distance(capsys):
    tifffile.imwrite(
        "s.tiff", SOURCE_PHANTOM.image, tile=(128, 128), resolution=(4e4, 4e4), resolutionunit="centimeter"
    )
    command = "train s.tiff --reference reference.png --method sn-gan -o m.model --minutes 0.005 --distil --json"
    assert main(command.split()) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["kind"] == "distilled"
    assert summary["mpp"] == 0.25
    assert load_model("m.model").header["distance"] == summary["distance"]


def test_progress_follows_the_nearest_limit_or_the_default_steps():
    assert Training("ast", minutes=10).compute_progress(step=10**6, seconds=300) == 0.5
    assert Training("ast", steps=100, minutes=10).compute_progress(step=100, seconds=300) == 1
    assert Training("ast").compute_progress(step=500, seconds=10**6) == 0.25


def test_patches_contain_scanned_tissue_and_match_their_labels():
    rgba = np.dstack([SOURCE_PHANTOM.image, np.full((512, 512), 255, np.uint8)])
    rgba[200:300, 200:300] = 0
    Image.fromarray(rgba).save("transparent.png")
    tiles = load_tiles("transparent.png")
    domain = Domain(tiles, [(tile.pixels.rgb[..., 0] // 2).astype(np.int8) for tile in tiles])
    rgb, labels = domain.sample_patches(500, np.random.default_rng(0))
    assert np.array_equal(labels, rgb[..., 0] // 2)
    assert rgb.max(3).min() > 0
    assert rgb.min(3).max() < 255
    tissue_fractions = (rgb[..., 1] < 225).mean((1, 2))
    assert tissue_fractions.min() > 0.2


def test_tile_count_is_bounded_and_split_equally_between_inputs(monkeypatch):
    monkeypatch.setattr(training_data, "MAX_TILE_COUNT", 4)
    tiles = load_tiles("source.png", "reference.png")
    assert sorted(tile.origin.name for tile in tiles) == ["reference", "reference", "source", "source"]


@pytest.mark.parametrize("strength", [0.6, 1.4])
def test_default_labels_are_nuclei_at_any_stain_strength(strength):
    phantom = draw_phantom(256, strength=strength)
    Image.fromarray(phantom.image).save("a.png")
    [labels] = compute_nucleus_labels(load_tiles("a.png"))
    assert compute_dice(labels, phantom.nuclei) > 0.85


def test_masks_are_optional_and_may_have_any_scale(tmp_path):
    classes = (SOURCE_PHANTOM.epithelium.astype(np.uint8) + SOURCE_PHANTOM.nuclei)[::2, ::2]
    (tmp_path / "masks").mkdir()
    Image.fromarray(classes * 100).save("masks/source.png")
    inputs = find_inputs(["source.png", "reference.png"])
    tiles = load_tiles("source.png", "reference.png")
    expected = {"source": classes.repeat(2, 0).repeat(2, 1), "reference": np.full((512, 512), -1)}
    for tile, labels in zip(tiles, load_mask_labels(tiles, inputs, "masks"), strict=True):
        assert np.array_equal(labels, expected[tile.origin.name][tile.region.slices])

    Image.fromarray(classes[:100]).save("masks/source.png")
    with pytest.raises(WsinormError, match="mask of the whole image"):
        load_mask_labels(tiles, inputs, "masks")


@pytest.mark.slow
def test_task_network_learns_the_labels():
    tiles = load_tiles("source.png")
    domain = Domain(tiles, [SOURCE_PHANTOM.nuclei[tile.region.slices].astype(np.int8) for tile in tiles])
    trainer = training.Trainer(Training("ast", steps=200, batch=4, width=8), domain, domain)
    trainer.run("checkpoint", lambda progress, status: None)

    image = torch.from_numpy(TEST_PHANTOM.image).permute(2, 0, 1)[None] / 255
    logits = trainer.method.task(trainer.method.critic.extract_features(image, image))
    predicted_nuclei = logits[0].argmax(0).numpy() == 1
    assert compute_dice(predicted_nuclei, TEST_PHANTOM.nuclei) > 0.7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("source.png -o old.model", "Pass --overwrite"),
        ("source.png -o reference.png --overwrite", "would overwrite the input"),
        ("source.png -o .", "would overwrite the input"),
        ("blank.png -o m", "no patch of tissue"),
        ("tiny.png -o m", "no patch of tissue"),
        ("missing.png -o m", "no such file"),
        ("source.png -o m --minutes nan", "--minutes must be positive"),
        ("source.png -o m --steps 0", "--steps must be between"),
        ("source.png -o m --mpp 0.5", "--source-mpp"),
        ("source.png -o m --labels .", "--method ast"),
    ],
)
def test_invalid_arguments_print_one_line_and_change_no_file(tmp_path, capsys, arguments, message):
    Image.new("RGB", (99, 99), (240, 240, 240)).save("blank.png")
    Image.fromarray(SOURCE_PHANTOM.image[200:220, 200:220]).save("tiny.png")
    (tmp_path / "old.model").write_text("existing content")
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(f"train {arguments} --reference reference.png --method staingan".split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_files

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.archive import create_image, fitted_settings  # noqa: F401
from helpers.slides import create_tissue_image, write_slide

from wsinorm import WsinormError
from wsinorm.evaluate.features import FeatureExtractor

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
h5py = pytest.importorskip("h5py")
from wsinorm.classify.encoder import EncoderClassifier  # noqa: E402
from wsinorm.learned.encoders import Encoder  # noqa: E402

PIPELINE_PATH = Path(__file__).parents[2] / "pipelines/features.py"
PATCHES = create_tissue_image(256, 256)[None, 96:160, 96:160]


@pytest.fixture
def encoder_name(tmp_path):
    torch.manual_seed(0)
    model_args = {"depth": 1, "img_size": 64, "fc_norm": False}
    network = timm.create_model(
        "vit_tiny_patch16_224", pretrained_cfg_overlay={"input_size": (3, 64, 64)}, **model_args
    )
    (tmp_path / "encoder").mkdir()
    timm.models.save_for_hf(network, tmp_path / "encoder", model_args=model_args, safe_serialization=True)
    return f"local-dir:{tmp_path / 'encoder'}"


def edit_config(encoder_name, section, **changes):
    path = Path(encoder_name.removeprefix("local-dir:")) / "config.json"
    config = json.loads(path.read_text())
    config[section].update(changes)
    path.write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("section", "changes"),
    [
        ("pretrained_cfg", {"mean": [0.1, 0.2, 0.3]}),
        ("pretrained_cfg", {"std": [0.1, 0.2, 0.3]}),
        ("model_args", {"global_pool": "avg"}),
        ("model_args", {"num_heads": 6}),
        ("model_args", {"act_layer": "relu"}),
    ],
)
def test_cache_misses_when_only_the_encoder_config_changes(encoder_name, tmp_path, section, changes):
    original = FeatureExtractor(encoder_name, tmp_path / "cache")
    original_features = original(PATCHES)
    edit_config(encoder_name, section, **changes)
    changed = FeatureExtractor(encoder_name, tmp_path / "cache")
    assert changed.encoder.digest == original.encoder.digest
    assert np.array_equal(changed(PATCHES), Encoder(encoder_name).embed_patches(PATCHES))
    assert not np.array_equal(changed(PATCHES), original_features)


def test_copied_encoder_has_the_same_cache_key(encoder_name, tmp_path):
    shutil.copytree(tmp_path / "encoder", tmp_path / "copy")
    assert Encoder(f"local-dir:{tmp_path / 'copy'}").cache_key == Encoder(encoder_name).cache_key


def test_classifier_checks_preprocessing_only_if_recorded(encoder_name):
    encoder = Encoder(encoder_name)
    header, _ = EncoderClassifier(encoder_name, encoder.digest, None, {}, encoder.preprocessing).serialize()
    header = json.loads(json.dumps(header))
    receptive_radius = EncoderClassifier.deserialize(header, {}).receptive_radius
    edit_config(encoder_name, "pretrained_cfg", mean=[0.1, 0.2, 0.3])
    with pytest.raises(WsinormError, match="preprocessing"):
        _ = EncoderClassifier.deserialize(header, {}).receptive_radius
    del header["encoder_preprocessing"]
    assert EncoderClassifier.deserialize(header, {}).receptive_radius == receptive_radius


@pytest.fixture
def run_pipeline(encoder_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("slides")
    write_slide("slides/a.tiff", create_tissue_image(256, 256), compression=None)
    main = runpy.run_path(str(PIPELINE_PATH))["main"]

    def run(*options, output_directory="out"):
        arguments = ["slides", output_directory, "--encoder", encoder_name, "--size", "64", "--workers", "0"]
        monkeypatch.setattr(sys, "argv", ["features.py", *arguments, *options])
        return main()

    return run


def read_features(path):
    with h5py.File(path) as file:
        return file["features"][()]


@pytest.mark.parametrize("change", ["mpp", "method", "reference", "slide", "encoder"])
def test_pipeline_replaces_outdated_file(run_pipeline, encoder_name, change):
    write_slide("reference.tiff", create_tissue_image(256, 256, seed=1))
    options = ["--reference", "reference.tiff"]
    assert run_pipeline(*options) == 0
    original_features = read_features("out/a.h5")
    if change == "mpp":
        options += ["--mpp", "0.6"]
    elif change == "method":
        options += ["--method", "none"]
    elif change == "reference":
        write_slide("reference.tiff", create_tissue_image(256, 256, seed=2, strength=1.3))
    elif change == "slide":
        stat = os.stat("slides/a.tiff")
        write_slide("slides/a.tiff", create_tissue_image(256, 256)[::-1], compression=None)
        os.utime("slides/a.tiff", ns=(stat.st_atime_ns, stat.st_mtime_ns + 1))
    else:
        edit_config(encoder_name, "pretrained_cfg", mean=[0.1, 0.2, 0.3])
    assert run_pipeline(*options) == 0
    assert run_pipeline(*options, output_directory="fresh") == 0
    assert np.array_equal(read_features("out/a.h5"), read_features("fresh/a.h5"))
    assert not np.array_equal(read_features("out/a.h5"), original_features)


@pytest.mark.usefixtures("fitted_settings")
def test_pipeline_accepts_immunostain_with_auto_stains(run_pipeline):
    write_slide("slides/b.tiff", create_image("ihc"))
    assert run_pipeline() == 1
    assert run_pipeline("--stains", "auto", "--reference", "slides/a.tiff") == 0
    assert sorted(os.listdir("out")) == ["a.h5", "b.h5"]


def test_pipeline_skips_slide_with_unchanged_content(run_pipeline):
    run_pipeline()
    mtime_ns = os.stat("out/a.h5").st_mtime_ns
    os.utime("slides/a.tiff", (0, 0))
    assert run_pipeline() == 0
    assert os.stat("out/a.h5").st_mtime_ns == mtime_ns


def test_pipeline_renames_outdated_files_that_it_cannot_replace(run_pipeline):
    for name in ("failed", "removed"):
        shutil.copy("slides/a.tiff", f"slides/{name}.tiff")
    run_pipeline()
    Path("slides/failed.tiff").write_text("truncated")
    os.remove("slides/removed.tiff")
    assert run_pipeline() == 1
    assert sorted(os.listdir("out")) == ["a.h5", "failed.h5.stale", "removed.h5"]
    run_pipeline("--reference", "dark")
    assert sorted(os.listdir("out")) == ["a.h5", "failed.h5.stale", "removed.h5.stale"]


def test_pipeline_changes_nothing_after_a_mistyped_reference(run_pipeline):
    run_pipeline()
    with pytest.raises(SystemExit):
        run_pipeline("--reference", "missing.svs")
    assert os.listdir("out") == ["a.h5"]


def test_pipeline_keeps_file_of_another_program(run_pipeline):
    os.mkdir("out")
    with h5py.File("out/a.h5", "w") as file:
        file["features"] = [[1.0]]
    assert run_pipeline() == 1
    assert read_features("out/a.h5").tolist() == [[1.0]]

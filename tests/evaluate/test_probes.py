"""The linear probes, on synthetic features and through the evaluate command."""

import csv

import numpy as np
import pytest
from helpers.browser import page  # noqa: F401
from helpers.slides import create_tissue_image, get_file_stamps, run_cli, write_slide
from PIL import Image

from wsinorm.evaluate import probes
from wsinorm.evaluate.conclusions import format_probe_conclusion
from wsinorm.evaluate.features import PatchFeatures
from wsinorm.io.dataset import Sample

# ruff: noqa: F811


def run_synthetic_probes(site_count=4, slides_per_site=4, signal=1.0, seed=0):
    """Probe features that encode the label and a per-slide offset. Those of "none" also have a per-site offset."""
    rng = np.random.default_rng(seed)
    samples = []
    features = []
    for site in range(site_count):
        site_offset = 2 * rng.normal(size=32)
        for slide in range(slides_per_site):
            slide_offset = 0.5 * rng.normal(size=32)
            for image in range(2):
                clean = 3 + slide_offset + 0.5 * rng.normal(size=(8, 32))
                clean[:4, :4] += signal
                by_method = {"clean": clean, "none": clean + site_offset}
                samples.append(Sample(f"{site}-{slide}-{image}", "", f"site {site}", slide=f"{site}-{slide}"))
                features.append(PatchFeatures(["a"] * 4 + ["b"] * 4, by_method, np.stack([by_method["none"]] * 2)))
    return probes.run_probes(samples, features, encoder_name="test", encoder_digest="", identity_method="none")


def test_removing_site_offset_helps_and_slide_offsets_do_not_leak_the_site():
    results = run_synthetic_probes(signal=2)
    site = results.figures["site accuracy"]
    confounded = results.figures["confounded"]
    assert site["none"].value > 0.95
    assert site["clean"].interval[0] < results.chance_levels["site accuracy"] == 0.25
    assert confounded["none"].value < 0.5 < confounded["clean"].interval[0]
    assert format_probe_conclusion(results).startswith("Normalizing with clean helped")


def test_zero_signal_rarely_gives_significant_difference():
    conclusions = [format_probe_conclusion(run_synthetic_probes(signal=0, seed=seed)) for seed in range(20)]
    assert len([text for text in conclusions if "no clear difference" in text]) >= 17


@pytest.mark.parametrize(
    "iter_splits", [probes.iter_site_splits, probes.iter_transfer_splits, probes.iter_confounded_splits]
)
def test_training_and_test_sets_have_no_common_slide(iter_splits):
    rng = np.random.default_rng(0)
    slides = rng.integers(20, size=600)
    labels = rng.integers(2, size=600)
    sites = np.where(rng.random(600) < 0.05, 0, slides % 4)
    splits = list(iter_splits(probes.PatchMetadata(slides, sites, labels, is_labeled=np.ones(600, bool))))
    assert splits
    for split in splits:
        assert set(slides[split.train]).isdisjoint(slides[split.test])


def test_too_few_sites_or_slides_give_no_accuracy():
    assert set(run_synthetic_probes(site_count=1).missing_reasons) == {"site accuracy", "transfer", "confounded"}
    assert "too few sites or slides" in format_probe_conclusion(run_synthetic_probes(site_count=2, slides_per_site=1))


def write_two_site_dataset(directory):
    """Write sites.csv and four images per site, as PNG files and as slides with two pixel sizes."""
    (directory / "in").mkdir()
    rows = [["image", "group", "label"]]
    for index in range(8):
        site, strength = ("<b>pale", 0.6) if index < 4 else ("dark", 1.3)
        image = create_tissue_image(448, 336, index, strength=strength, margin=0)
        if index in (0, 4):
            Image.fromarray(image).save(directory / f"in/{index}.png")
        elif index == 7:
            write_slide(directory / f"in/{index}.svs", image.repeat(2, axis=0).repeat(2, axis=1), mpp=0.25)
        else:
            write_slide(directory / f"in/{index}.svs", image, mpp=0.5)
        rows.append([index, site, "ab"[index % 2]])
    with open(directory / "sites.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.mark.slow
def test_command_probes_labeled_slides_and_caches_features(tmp_path, page):
    pytest.importorskip("timm")
    write_two_site_dataset(tmp_path)
    common_arguments = ("evaluate", "in", "--groups", "sites.csv")
    command = (*common_arguments, "--encoder", "resnet18.a1_in1k", "--methods", "rfcc", "-o", "out")
    result = run_cli(*command, cwd=tmp_path)
    assert result.returncode == 0, result.stderr

    with open(tmp_path / "out/summary.csv") as file:
        summary = {row["method"]: row for row in csv.DictReader(file)}
    assert list(summary) == ["rfcc", "none", "augmentation"]
    assert float(summary["none"]["site accuracy"]) > max(float(summary["rfcc"]["site accuracy"]), 0.8)
    assert all(0 <= float(row[name]) <= 1 for row in summary.values() for name in ("transfer", "confounded low"))
    page.goto((tmp_path / "out/index.html").as_uri())
    assert page.locator(".verdict").first.text_content() in result.stdout

    cache_stamps = get_file_stamps(tmp_path / "out/.features")
    assert run_cli(*command, "--overwrite", cwd=tmp_path).stdout == result.stdout
    assert get_file_stamps(tmp_path / "out/.features") == cache_stamps

    failure = run_cli(*common_arguments, "--encoder", "no-such-net", "-o", "other", cwd=tmp_path)
    assert "cannot be loaded" in failure.stderr

"""The evaluate command, on uniform images with values computed by hand, and on phantoms."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import wsinorm.evaluate
from wsinorm.cli import main
from wsinorm.errors import WsinormError
from wsinorm.evaluate import images
from wsinorm.evaluate.comparison import MethodOutput, create_method_runner, run_study
from wsinorm.io.dataset import find_samples
from wsinorm.methods.phantom import draw_phantom


def save_image(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(array, np.uint8)).save(path)


def read_rows(path, *key_columns):
    """Return the rows of a CSV file, keyed by tuples of their values in `key_columns`."""
    with open(path, encoding="utf-8", newline="") as file:
        return {tuple(row[name] for name in key_columns): row for row in csv.DictReader(file)}


def run_evaluate(*arguments):
    return main(["evaluate", *map(str, arguments)])


def run_without_normalization(samples):
    return run_study(samples, {"none": create_method_runner("none")})


@pytest.fixture(scope="module")
def phantom_dataset(tmp_path_factory):
    """Six phantoms in two groups, with different staining strengths, with masks of their nuclei."""
    root = tmp_path_factory.mktemp("phantom_dataset")
    for seed, strength in enumerate([0.5, 0.6, 0.75, 1.25, 1.45, 1.7]):
        phantom = draw_phantom(256, strength=strength, seed=seed, margin=0.08)
        save_image(root / "images" / f"{seed}.png", phantom.image)
        save_image(root / "masks" / f"{seed}.png", 255 * phantom.nuclei)
    rows = [f"{index}.png,{group}\n" for index, group in enumerate("ababab")]
    (root / "groups.csv").write_text("image,group\n" + "".join(rows))
    return root


@pytest.fixture
def band_dataset(tmp_path):
    """Three images of vertical bands: two labeled in one color, one labeled in another, and one unlabeled."""
    bands = {
        "a": [(150, 50, 100), (200, 200, 200), (200, 100, 200)],
        "b": [(180, 60, 120), (150, 150, 150), (200, 100, 100)],
        "c": [(90, 30, 60), (240, 240, 240), (200, 100, 150)],
    }
    for name, (first, second, rest) in bands.items():
        save_image(tmp_path / "images" / f"{name}.png", np.repeat([[first, first, second, rest]], 8, 1).repeat(8, 0))
        save_image(tmp_path / "masks" / f"{name}.png", np.repeat([[1, 1, 1, 0]], 8, 1).repeat(8, 0))
    return tmp_path


def test_csv_files_match_manual_calculation(band_dataset):
    assert (
        run_evaluate(
            band_dataset / "images", "--masks", band_dataset / "masks", "--methods", "none", "-o", band_dataset / "out"
        )
        == 0
    )
    image_rows = read_rows(band_dataset / "out/per-image.csv", "image")
    summary = read_rows(band_dataset / "out/summary.csv", "method")["none",]
    # Medians 100, 120, 60 and maxima 200, 150, 240, as in test_measures.py.
    assert [float(image_rows[name,]["nmi"]) for name in "abc"] == [0.5, 0.8, 0.25]
    assert float(image_rows["b",]["bicc"]) == 0.4625
    assert float(read_rows(band_dataset / "out/per-group.csv", "group")["images",]["wscc"]) == pytest.approx(0.226458)
    expected = {
        "ssim": 1,
        # The unlabeled bands are magenta (300), red (0) and half-way between, with intensities 500, 400 and 450 of 765.
        "rest hue": 330,
        "rest hue between": 30,
        "rest hue within": 0,
        "rest intensity": 450 / 765,
        "rest intensity between": 50 / 765,
        "rest saturation": (2 / 5 + 1 / 4 + 1 / 3) / 3,
        # Saturations 1/2, 1/2 and 0 deviate by sqrt(2) / 6. The hue of gray is undefined.
        "labelled saturation within": 2**0.5 / 6,
        "labelled hue": 330,
    }
    assert {name: float(summary[name]) for name in expected} == pytest.approx(expected, abs=1e-4)


def test_spread_is_measured_in_cielab(tmp_path):
    # Grays of 119 and 59 have a lightness of 50.03 and 24.87.
    for value in (119, 59):
        save_image(tmp_path / f"{value}.png", np.full((8, 8, 3), value))
        save_image(tmp_path / f"masks/{value}.png", np.ones((8, 8)))
    scores = run_without_normalization(find_samples([tmp_path], tmp_path / "masks")).comparison.scores
    assert scores["none"].overall["labelled spread"] == pytest.approx(12.58, abs=0.01)


def test_sigma_is_computed_within_groups_and_only_for_estimated_stains(phantom_dataset):
    vectors = iter([[3, 4, 0], [0, 1, 0], [4, 3, 0], [0, 1, 0]])
    samples = find_samples([phantom_dataset / "images"], groups=phantom_dataset / "groups.csv")[:4]
    methods = {
        "x": lambda image: MethodOutput(image.rgb, np.array([next(vectors)])),
        "ruifrok": create_method_runner("ruifrok"),
    }
    scores = run_study(samples, methods).comparison.scores
    # In group a, two of the three channels deviate by 0.2 / sqrt(2).
    np.testing.assert_allclose(scores["x"].per_group["stain 1 sigma"], [0.094281, 0], atol=1e-6)
    assert "stain 1 sigma" not in scores["ruifrok"].overall


def test_normalization_significantly_reduces_color_spread(phantom_dataset, tmp_path, capsys):
    options = [
        "--masks",
        phantom_dataset / "masks",
        "--groups",
        phantom_dataset / "groups.csv",
        "--methods",
        "macenko,reinhard",
    ]
    assert run_evaluate(phantom_dataset / "images", *options, "-o", tmp_path) == 0
    summary = read_rows(tmp_path / "summary.csv", "method")
    tests = read_rows(tmp_path / "tests.csv", "other", "measure")
    assert float(summary["macenko",]["labelled spread"]) < float(summary["none",]["labelled spread"]) / 3
    assert float(tests["none", "labelled spread"]["wilcoxon"]) == 1 / 64  # All six differences have one sign.
    assert float(tests["none", "ssim"]["wilcoxon"]) == 1
    assert tests["none", "wscc"]["pairs"] == "2"
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert page.count("<img ") == 6 * 3
    assert page.count("<svg ") == 9
    assert capsys.readouterr().out.endswith("index.html\n")


def test_unreadable_image_is_excluded_and_reported(band_dataset, capsys):
    (band_dataset / "images/broken.png").write_bytes(b"not an image")
    assert run_evaluate(band_dataset / "images", "--methods", "none", "-o", band_dataset / "out") == 1
    assert "broken.png" in capsys.readouterr().err
    assert "broken.png" in (band_dataset / "out/index.html").read_text(encoding="utf-8")
    assert len(read_rows(band_dataset / "out/per-image.csv", "image")) == 3


def test_unmasked_image_contributes_only_to_mask_independent_measures(band_dataset, capsys):
    (band_dataset / "masks/c.png").unlink()
    assert (
        run_evaluate(
            band_dataset / "images", "--masks", band_dataset / "masks", "--methods", "none", "-o", band_dataset / "out"
        )
        == 0
    )
    image_rows = read_rows(band_dataset / "out/per-image.csv", "image")
    assert (image_rows["c",]["nmi"], image_rows["c",]["rest hue"], image_rows["c",]["ssim"]) == ("", "", "1.0")
    assert float(image_rows["a",]["bicc"]) == 0.55  # (100 + 120) / 200 / 2
    assert "No mask for 1" in capsys.readouterr().err


@pytest.mark.slow
def test_large_image_is_measured_on_sampled_tiles(tmp_path, monkeypatch):
    phantom = draw_phantom((1500, 1100))
    save_image(tmp_path / "images/a.png", np.tile(phantom.image, (3, 2, 1)))
    save_image(tmp_path / "masks/a.png", np.tile(phantom.nuclei, (3, 2)))
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 1 << 20)
    image = images.read_evaluation_image(find_samples([tmp_path / "images"], tmp_path / "masks")[0])
    assert len(image.rgb.reshape(-1, 3)) < image.slide.size.area
    median = np.median(phantom.image[phantom.nuclei].mean(axis=1))
    assert images.measure_image(image, image.rgb)["median"] == pytest.approx(median, abs=1)


@pytest.mark.parametrize(
    ("masks", "classes"),
    [
        ([[1, 2], [2, 2]], ["class 1", "class 2"]),
        ([[1, 1], [255, 255]], ["labelled"]),
        ([range(1, 9), range(5, 13)], ["labelled"]),
        ([[(255, 0, 0), (0, 200, 0)]] * 2, ["class #00c800", "class #ff0000"]),
    ],
)
def test_mask_values_are_classes_except_in_binary_and_instance_masks(tmp_path, masks, classes):
    for name, values in zip("ab", masks, strict=True):
        save_image(tmp_path / f"{name}.png", np.full((1, len(values), 3), (150, 50, 100)))
        save_image(tmp_path / "masks" / f"{name}.png", [list(values)])
    study = run_without_normalization(find_samples([tmp_path], tmp_path / "masks"))
    assert study.comparison.classes == ["tissue", *classes]


def test_directories_define_groups_and_disambiguate_equal_stems(band_dataset):
    for directory in ("x", "y"):
        shutil.copytree(band_dataset / "images", band_dataset / "sites" / directory)
        shutil.copytree(band_dataset / "masks", band_dataset / "labels" / directory)
    sample = find_samples([band_dataset / "sites"], band_dataset / "labels")[4]
    assert (sample.name, sample.group, sample.mask) == ("y/b", "y", str(band_dataset / "labels/y/b.png"))
    with pytest.raises(WsinormError, match="must include the directory"):
        find_samples([band_dataset / "sites"], band_dataset / "masks")


def test_group_table_exported_by_spreadsheet_is_parsed(band_dataset):
    (band_dataset / "groups.csv").write_bytes(
        "Image;Patient\r\nb;Zoe\u0308\u00a0B\r\nC:\\scans\\a.png;7\r\nc.png ;7\r\n".encode("utf-8-sig")
    )
    samples = find_samples([band_dataset / "images"], groups=band_dataset / "groups.csv", group_column="Patient")
    assert samples == find_samples([band_dataset / "images"], groups=band_dataset / "groups.csv")
    assert [sample.group for sample in samples] == ["7", "Zoë B", "7"]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("image,group\na,1\nb,1\n", "no group, such as c"),
        ("image,group\na,1\nb,1\nc,1\na.png,2\n", "a has 2 groups"),
        ("image,site,grade\na,1,x\n", "group_column"),
    ],
)
def test_incomplete_or_ambiguous_group_table_raises(band_dataset, groups, message):
    (band_dataset / "groups.csv").write_text(groups)
    with pytest.raises(WsinormError, match=message):
        find_samples([band_dataset / "images"], groups=band_dataset / "groups.csv")


def test_invalid_masks_raise(band_dataset):
    save_image(band_dataset / "small/a.png", np.ones((4, 4)))
    save_image(band_dataset / "lossy/a.jpg", np.ones((8, 32)))
    save_image(band_dataset / "other/z.png", np.ones((8, 32)))
    for directory, message in [("small", "its mask is 4 x 4"), ("lossy", "JPEG"), ("other", "no mask has the name")]:
        with pytest.raises(WsinormError, match=message):
            run_without_normalization(find_samples([band_dataset / "images/a.png"], band_dataset / directory))


def test_overwrite_replaces_previous_study_but_not_unowned_files(band_dataset, capsys):
    (band_dataset / "summary.csv").write_text("image,group\na,1\nb,1\nc,1\n")
    arguments = [band_dataset / "images", "--methods", "none", "-o", band_dataset]
    assert run_evaluate(*arguments, "--overwrite") == 1
    assert (band_dataset / "summary.csv").read_text().startswith("image,group")
    (band_dataset / "summary.csv").unlink()
    assert run_evaluate(*arguments) == 0
    assert run_evaluate(*arguments) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run_evaluate(*arguments, "--overwrite") == 0


def test_image_names_are_escaped_in_csv_and_html(band_dataset):
    (band_dataset / "images/a.png").rename(band_dataset / "images/=<b onclick=x>.png")
    assert run_evaluate(band_dataset / "images", "--methods", "none", "-o", band_dataset / "out") == 0
    assert ("'=<b onclick=x>",) in read_rows(band_dataset / "out/per-image.csv", "image")
    page = (band_dataset / "out/index.html").read_text(encoding="utf-8")
    assert "&lt;b onclick=x&gt;" in page
    assert "<b onclick" not in page


def test_conclusion_recommends_method_that_preserves_structure(phantom_dataset):
    methods = {"constant": lambda rgb: np.full_like(rgb, 180), "rfcc": "rfcc", "none": "none"}
    study = wsinorm.evaluate.compare(phantom_dataset / "images", methods, masks=phantom_dataset / "masks")
    assert study.verdicts[0].startswith("For color, use rfcc.")


def test_single_image_gives_no_recommendation(phantom_dataset):
    study = wsinorm.evaluate.compare(phantom_dataset / "images/0.png", ["rfcc", "none"])
    assert "at least two images" in study.verdicts[0]

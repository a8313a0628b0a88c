"""The report: its entries, and its page in Chromium."""

import base64
import doctest
import io
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.browser import page  # noqa: F401
from helpers.slides import create_tissue_image, get_file_stamps, read_output_levels, run_cli, write_slide
from PIL import Image
from skimage.color import rgb2lab

import wsinorm
from wsinorm.engine.cohort import write_cohort
from wsinorm.engine.options import Options
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import InvalidArgumentError, OverwriteError, WsinormError
from wsinorm.io.readers.raw import open_raw_levels
from wsinorm.io.writers.layout import Channel, PixelFormat
from wsinorm.qc.report import api
from wsinorm.qc.report.api import write_report

# ruff: noqa: F811

CLASSIFIER_COUNTS = {"classified_pixels": 40, "epithelium_pixels": 10}
MARKUP = "<img src=x onerror=document.title='run'> & \"a\" {{7 + 7}}"


class ExtractGreen(Transform):
    """Stands in for a classifier: one channel, and no profile."""

    name = "custom"

    def __init__(self):
        super().__init__(pixel_format=PixelFormat((Channel("Greenness", "FFFFFF"),), "uint8", fill=0))

    def apply(self, pixels, region, out):
        out[..., 0] = pixels.rgb[..., 1]
        return CLASSIFIER_COUNTS


class ReverseChannels(Transform):
    """Stands in for a learned model: RGB, and no profile."""

    name = "custom"

    def apply(self, pixels, region, out):
        out[...] = pixels.rgb[..., ::-1]


@pytest.fixture
def report_path(tmp_path):
    return tmp_path / "report.html"


@pytest.fixture
def open_report(page, report_path):
    """Return a function that writes the report of an output, and loads it in `page`."""

    def write_and_load(output):
        write_report(output, report_path, overwrite=True)
        page.goto(report_path.as_uri())

    return write_and_load


def read_view_images(page, view_index):
    """Return the images of one view by label. View 0 is the first card's overview, and its crops follow."""
    images = {}
    for element in page.locator(".view").nth(view_index).locator("img").all():
        data = base64.b64decode(element.get_attribute("src").partition(",")[2])
        images[element.get_attribute("alt")] = np.asarray(Image.open(io.BytesIO(data)), float)
    return images


def get_crop_slices(page, view_index):
    caption = page.locator(".view figcaption").nth(view_index).text_content()
    x, y = map(int, re.findall(r"[xy] (\d+)", caption))
    height, width, _ = read_view_images(page, view_index)["Before"].shape
    return np.s_[y : y + height, x : x + width]


def get_issue_labels(entries):
    return {entry.name: [issue.label for issue in entry.issues] for entry in entries}


def write_images(directory, count, size=300):
    """Write PNGs of increasing stain strength, named by index."""
    directory.mkdir(exist_ok=True)
    for index in range(count):
        Image.fromarray(create_tissue_image(size, size, strength=0.6 + 0.1 * index)).save(directory / f"{index}.png")
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.zarr", {"chunk_size": 128}), ("b.zarr", {"ngff": "0.5"}), ("c.tiff", {"chunk_size": 256}), ("d.png", {})],
)
def test_images_match_source_and_output_after_the_source_is_deleted(page, open_report, tmp_path, name, options):
    source = create_tissue_image(1400, 900, strength=0.5)
    output_path = tmp_path / name
    wsinorm.normalize_slide(write_slide(tmp_path / "in.tiff", source), output_path, **options)
    (tmp_path / "in.tiff").unlink()
    open_report(output_path)

    is_plain_image = name.endswith(".png")
    output = np.asarray(Image.open(output_path)) if is_plain_image else read_output_levels(output_path)[0]
    assert np.abs(output.astype(float) - source).mean() > 15
    view_count = page.locator(".view").count()
    assert view_count == (2 if is_plain_image else 4)
    for label, full_image in (("Before", source), ("After", output)):
        overview = read_view_images(page, 0)[label]
        height, width, _ = overview.shape
        expected_overview = Image.fromarray(full_image).resize((width, height), Image.Resampling.BOX)
        assert np.abs(overview - expected_overview).mean() < 6
        for view_index in range(1, view_count):
            crop = read_view_images(page, view_index)[label]
            assert np.abs(crop - full_image[get_crop_slices(page, view_index)]).mean() < 5
    assert all(url.startswith(("data:", page.url)) for url in page.requested)


@pytest.mark.slow
def test_scale_bar_matches_its_label_and_mouse_down_shows_before(page, open_report, tmp_path):
    slide = write_slide(tmp_path / "in.tiff", create_tissue_image(1400, 900), mpp=0.25)
    wsinorm.normalize_slide(slide, tmp_path / "a.zarr")
    open_report(tmp_path / "a.zarr")
    crop = page.locator(".view").nth(1)
    before, after = crop.locator("img").all()
    after.hover()
    assert after.bounding_box()["width"] == 256
    assert crop.locator(".scale").text_content() == "10 µm"
    assert crop.locator(".scale").bounding_box()["width"] == pytest.approx(10 / 0.25, abs=0.1)
    assert before.bounding_box() != after.bounding_box()
    page.mouse.down()
    assert before.bounding_box() == after.bounding_box()


@pytest.mark.slow
def test_large_marks_give_an_issue_with_advice_and_the_keyboard_shows_before(page, open_report, tmp_path):
    marked_image = create_tissue_image().copy()
    marked_image[150:300] = marked_image[150:300] * np.array([0.15, 0.5, 0.35])
    slide = write_slide(tmp_path / "in.tiff", marked_image)
    wsinorm.normalize_slide(slide, tmp_path / "a.svs", "dark")
    open_report(tmp_path / "a.svs")
    assert page.locator(".card.doubtful .chip").first.text_content() == "large marks"
    assert "scan it again" in page.locator(".advice").first.text_content()
    before, after = page.locator(".view").first.locator("img").all()
    for key in ("Tab", "Space"):
        assert before.bounding_box() != after.bounding_box()
        page.keyboard.press(key)
    assert before.bounding_box() == after.bounding_box()
    methods_paragraph = page.locator("blockquote").text_content()
    assert wsinorm.__version__ in methods_paragraph
    assert wsinorm.open(slide, "dark").reference.digest in methods_paragraph


@pytest.mark.slow
def test_hue_wheel_marks_cluster_hues_and_swatch_shows_the_background(page, open_report, tmp_path):
    slide = write_slide(tmp_path / "in.tiff", create_tissue_image())
    wsinorm.normalize_slide(slide, tmp_path / "a.zarr", method="rfcc-paper")
    open_report(tmp_path / "a.zarr")
    clusters = wsinorm.fit(slide, method="rfcc-paper").clusters
    markers = page.locator(".cluster circle").all()
    assert len(markers) == len(clusters) >= 2
    for marker, cluster in zip(markers, clusters, strict=True):
        x = float(marker.get_attribute("cx"))
        y = float(marker.get_attribute("cy"))
        assert np.degrees(np.arctan2(x, -y)) % 360 == pytest.approx(cluster.hue_degrees, abs=0.2)
    swatch_style = page.locator(".stains tr", has_text="glass").locator("i").first.get_attribute("style")
    assert list(bytes.fromhex(swatch_style[-6:])) == pytest.approx([238, 234, 228], abs=1)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "expected_stain_table_count"), [("reinhard", 0), ("macenko", 1)])
def test_method_without_a_histogram_has_no_hue_wheel(page, open_report, tmp_path, method, expected_stain_table_count):
    wsinorm.normalize_cohort(write_images(tmp_path / "in", 1), tmp_path / "out", method=method)
    open_report(tmp_path / "out")
    assert page.locator(".view").count() == 2
    assert page.locator(".wheel").count() == 0
    assert page.locator(".stains", has_text="eosin").count() == expected_stain_table_count


@pytest.mark.slow
def test_separated_output_has_one_image_per_stain(page, open_report, tmp_path):
    wsinorm.separate_slide(write_slide(tmp_path / "in.tiff", create_tissue_image()), tmp_path / "a.zarr")
    open_report(tmp_path / "a.zarr")
    images = read_view_images(page, 1)
    densities = read_output_levels(tmp_path / "a.zarr")[0][get_crop_slices(page, 1)]
    assert list(images) == ["Before", "Hematoxylin", "Eosin"]
    for channel, stain in enumerate(["Hematoxylin", "Eosin"]):
        assert np.corrcoef(images[stain][..., 1].ravel(), densities[..., channel].ravel())[0, 1] < -0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.zarr", "a.tiff", "a.png"])
def test_single_channel_output_is_shown_in_grayscale(page, open_report, tmp_path, name):
    source = create_tissue_image()
    write_cohort(ExtractGreen(), [write_slide(tmp_path / "in.tiff", source)], tmp_path / name, Options())
    open_report(tmp_path / name)
    expected = source[get_crop_slices(page, 1)][..., 1:2]
    assert np.abs(read_view_images(page, 1)["Greenness"] - expected).mean() < 4


@pytest.mark.parametrize("name", ["a.zarr", "a.tiff", "a.ome.tiff"])
def test_raw_levels_cover_the_whole_pyramid(tmp_path, name):
    source = create_tissue_image()
    options = Options(chunk_size=256, lossless=True)
    write_cohort(ExtractGreen(), [write_slide(tmp_path / "in.tiff", source)], tmp_path / name, options)
    levels = open_raw_levels(str(tmp_path / name))
    assert [level.size for level in levels[:2]] == [(700, 500), (350, 250)]
    assert np.array_equal(levels[0].read(levels[0].size.region), source[..., 1:2])
    assert levels[1].read(levels[1].size.region).shape == (250, 350, 1)


@pytest.mark.slow
def test_epithelial_fraction_matches_the_classifier(page, open_report, tmp_path):
    inference = pytest.importorskip("wsinorm.classify.inference")
    write_cohort(ExtractGreen(), [write_images(tmp_path / "in", 1)], tmp_path / "out", Options())
    open_report(tmp_path / "out")
    assert inference.epithelial_share(CLASSIFIER_COUNTS) == 0.25
    assert page.locator("dl div", has_text="Epithelium").locator("dd").text_content() == "25%"


@pytest.mark.slow
def test_output_without_profiles_has_images_and_color_plots(page, open_report, tmp_path):
    write_cohort(ReverseChannels(), [write_images(tmp_path / "in", 2)], tmp_path / "out", Options())
    open_report(tmp_path / "out")
    overview = read_view_images(page, 0)
    assert np.abs(overview["After"] - overview["Before"][..., ::-1]).mean() < 8
    assert page.locator(".dot").count() == 4
    assert page.locator(".stains").count() == 0


@pytest.mark.slow
def test_patch_has_no_before_image(page, open_report, tmp_path):
    wsinorm.normalize_cohort(write_images(tmp_path / "in", 3, size=200), tmp_path / "out")
    open_report(tmp_path / "out")
    assert list(read_view_images(page, 0)) == ["After"]
    assert page.locator(".dot").count() == 3
    assert page.locator(".contacts a.sound").count() == 3


@pytest.mark.slow
def test_plotted_colors_match_the_tissue_and_their_spread_decreases(page, tmp_path, report_path):
    wsinorm.normalize_cohort(write_images(tmp_path / "in", 8), tmp_path / "out")
    for entry in write_report([tmp_path / "out"], report_path):
        source = np.asarray(Image.open(tmp_path / "in" / entry.name).reduce(4))
        output = np.asarray(Image.open(tmp_path / "out" / entry.name).reduce(4))
        is_tissue = source[..., 1] < 210
        assert entry.lab_before == pytest.approx(np.median(rgb2lab(source)[is_tissue], 0), abs=2.5)
        assert entry.lab_after == pytest.approx(np.median(rgb2lab(output)[is_tissue], 0), abs=2.5)
    page.goto(report_path.as_uri())
    spread_before, spread_after = map(float, page.locator(".spread").all_text_contents())
    assert spread_after < spread_before
    page.locator(".panels figure").first.locator("a", has_text="7.png").click()
    assert page.locator(".card:target .name").text_content() == "7.png"


def test_color_outlier_gets_an_issue(tmp_path, report_path):
    input_directory = write_images(tmp_path / "in", 8)
    Image.fromarray(create_tissue_image(300, 300)[..., [1, 0, 2]]).save(input_directory / "green.png")
    write_cohort(ReverseChannels(), [input_directory], tmp_path / "out", Options())
    labels_by_name = get_issue_labels(write_report([tmp_path / "out"], report_path))
    assert {name: labels for name, labels in labels_by_name.items() if labels} == {"green.png": ["stands out"]}


@pytest.mark.slow
def test_mixed_references_give_a_warning(page, open_report, tmp_path):
    input_directory = write_images(tmp_path / "in", 2)
    wsinorm.normalize_slide(input_directory / "0.png", tmp_path / "out/0.png")
    wsinorm.normalize_slide(input_directory / "1.png", tmp_path / "out/1.png", reference=create_tissue_image())
    open_report(tmp_path / "out")
    assert "2 different references" in page.locator(".warning").text_content()


@pytest.mark.slow
def test_broken_outputs_are_listed_first_and_do_not_fail_the_report(page, tmp_path, report_path):
    input_directory = tmp_path / "in"
    output_directory = tmp_path / "out"
    input_directory.mkdir()
    for stem in ("a-valid", "chunk-corrupt", "chunk-missing", "damaged", "incomplete", "metadata-corrupt", "removed"):
        write_slide(input_directory / f"{stem}.tiff", create_tissue_image())
    write_slide(input_directory / "blank.tiff", np.full((400, 400, 3), 240, np.uint8))
    (input_directory / "=failed.svs").write_text("not a slide")
    wsinorm.normalize_cohort([input_directory], output_directory)

    (output_directory / "chunk-corrupt.zarr/0/0/0/0").write_bytes(b"invalid")
    (output_directory / "chunk-missing.zarr/0/0/0/0").unlink()
    (output_directory / "damaged.zarr/.zattrs").unlink()
    assert wsinorm.verify(output_directory / "damaged.zarr").fault
    (output_directory / "incomplete.zarr/wsinorm").rename(output_directory / "incomplete.zarr.partial")
    shutil.rmtree(output_directory / "incomplete.zarr")
    (output_directory / "metadata-corrupt.zarr/wsinorm/record.json").write_text("{")
    shutil.rmtree(output_directory / "removed.zarr")
    stamps = get_file_stamps(output_directory)

    result = run_cli("report", output_directory, "-o", report_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "7 unusable, 1 doubtful, 1 sound" in result.stdout
    assert get_file_stamps(output_directory) == stamps

    page.goto(report_path.as_uri())
    text_by_name = {card.locator(".name").text_content(): card.text_content() for card in page.locator(".card").all()}
    expected_fragments = {
        "=failed.zarr": "not a slide or an image",
        "chunk-corrupt.zarr": "is damaged",
        "chunk-missing.zarr": "blank where the source has tissue",
        "damaged.zarr": "found damage",
        "incomplete.zarr": "is unfinished",
        "metadata-corrupt.zarr": "record is damaged",
        "removed.zarr": "no longer exists",
        "blank.zarr": "No tissue was found",
        "a-valid.zarr": "hematoxylin",
    }
    assert list(text_by_name) == list(expected_fragments)
    assert page.locator(".contacts .name").all_text_contents() == list(expected_fragments)
    for name, fragment in expected_fragments.items():
        assert fragment in text_by_name[name]


def test_cohort_with_only_failures_has_a_report(tmp_path, report_path):
    (tmp_path / "a.svs").write_text("not a slide")
    wsinorm.normalize_cohort([tmp_path / "a.svs"], tmp_path / "out")
    assert get_issue_labels(write_report([tmp_path / "out"], report_path)) == {"a.zarr": ["failed"]}


def test_equal_file_names_are_disambiguated_and_repeated_paths_are_deduplicated(tmp_path, report_path):
    input_directory = write_images(tmp_path / "in", 1)
    (input_directory / "bad.png").write_text("not an image")
    for site in ("x", "y"):
        wsinorm.normalize_cohort([input_directory], tmp_path / "out" / site)
    entries = write_report([tmp_path / "out", tmp_path / "out/x/0.png"], report_path)
    assert [entry.name for entry in entries] == ["x/bad.png", "y/bad.png", "x/0.png", "y/0.png"]


@pytest.mark.slow
def test_markup_in_names_is_escaped(page, open_report, tmp_path):
    input_directory = write_images(tmp_path / "in", 2)
    (input_directory / "0.png").rename(input_directory / f"{MARKUP}.png")
    (input_directory / f"{MARKUP} 2.png").write_text("not an image")
    wsinorm.normalize_cohort([input_directory], tmp_path / "out")
    open_report(tmp_path / "out")
    assert page.locator(".card .name").all_text_contents() == [f"{MARKUP} 2.png", "1.png", f"{MARKUP}.png"]
    assert MARKUP in page.locator(".issue").first.text_content()
    assert page.locator("img[onerror]").count() == 0
    open_report(tmp_path / f"out/{MARKUP}.png")
    assert page.title() == f"{MARKUP}.png"


def test_output_at_a_url_has_images(tmp_path, report_path):
    url = f"memory://report-{tmp_path.name}"
    wsinorm.normalize_cohort([write_slide(tmp_path / "a.tiff", create_tissue_image())], url)
    assert get_issue_labels(write_report([url], report_path)) == {"a.zarr": []}
    assert report_path.read_text(encoding="utf-8").count('alt="After"') >= 2


@pytest.mark.slow
def test_large_cohort_is_sampled_and_only_flagged_outputs_are_detailed(page, open_report, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "MAX_DETAILED_CARDS", 2)
    monkeypatch.setattr(api, "MAX_CARDS", 4)
    input_directory = write_images(tmp_path / "in", 7)
    Image.new("RGB", (300, 300), (240, 240, 240)).save(input_directory / "blank.png")
    wsinorm.normalize_cohort([input_directory], tmp_path / "out", format="zarr")
    open_report(tmp_path / "out")
    assert page.locator(".card .name").all_text_contents() == ["blank.zarr", "0.zarr", "2.zarr", "4.zarr"]
    crop_widths = [int(card.locator("img").last.get_attribute("width")) for card in page.locator(".card").all()]
    assert crop_widths == [256, 112, 112, 112]
    assert page.locator(".counts dd").all_text_contents() == ["0", "1", "7"]
    assert "shows 4 of them" in page.locator(".warning").text_content()


def test_invalid_arguments_leave_an_existing_page_unchanged(tmp_path, report_path):
    output_directory = tmp_path / "out"
    wsinorm.normalize_cohort(write_images(tmp_path / "in", 1), output_directory)
    report_path.write_text("existing")
    with pytest.raises(OverwriteError) as raised:
        write_report(output_directory, report_path)
    assert raised.value.parameter == "overwrite"
    with pytest.raises(InvalidArgumentError, match="one HTML file"):
        write_report(output_directory, output_directory / "0.png", overwrite=True)
    with pytest.raises(InvalidArgumentError, match="outputs is empty"):
        write_report([], report_path, overwrite=True)
    with pytest.raises(WsinormError, match="cannot have a query or a password"):
        write_report(output_directory, "memory://reports/report.html?key=secret")
    for missing_name in ("missing", "missing.zarr"):
        with pytest.raises(WsinormError, match=f"{missing_name}: there is no"):
            write_report(tmp_path / missing_name, report_path, overwrite=True)
    assert report_path.read_text() == "existing"


def test_docstring_example_runs_and_prints_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_slide("slide.svs", create_tissue_image(512, 512))
    package = SimpleNamespace(normalize_slide=wsinorm.normalize_slide, write_report=write_report)
    example = doctest.DocTestParser().get_doctest(write_report.__doc__, {"wsinorm": package}, "write_report", None, 0)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert results.attempted
    assert not results.failed
    assert capsys.readouterr() == ("", "")

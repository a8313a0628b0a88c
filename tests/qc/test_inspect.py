"""Inspecting a cohort, through the command and through `inspect_cohort`."""

import csv
import os
import shlex

import numpy as np
import pytest
from distributed import Client
from helpers.browser import page  # noqa: F401
from helpers.slides import create_tissue_image, get_file_stamps, read_output_levels, run_cli, write_slide

import wsinorm
from wsinorm.errors import MissingColumnError
from wsinorm.methods.phantom import draw_phantom
from wsinorm.qc.inspect.api import inspect_cohort
from wsinorm.qc.inspect.clustering import cluster_slides, measure_association

# ruff: noqa: F811

MARKUP_NAME = "=<img src=x onerror=document.title='run'> & \"a\""
STRENGTH_BY_SITE = {"pale": 0.55, "normal": 0.9, "dark": 1.4}


@pytest.fixture
def cohort(tmp_path):
    """Three sites, of which "dark" has all the tumors, and an H-DAB, a blank and a corrupt slide."""
    (tmp_path / "in").mkdir()
    rows = [["path", "Site", "Label"]]
    for site, strength in STRENGTH_BY_SITE.items():
        for seed in range(4):
            write_slide(tmp_path / f"in/{site}{seed}.svs", create_tissue_image(320, 320, seed, strength=strength))
            rows.append([f"in/{site}{seed}.svs", site, "tumor" if site == "dark" else "benign"])
    write_slide(tmp_path / f"in/{MARKUP_NAME}.svs", draw_phantom(320, "hdab").image)
    write_slide(tmp_path / "in/blank.svs", np.full((300, 300, 3), 236, np.uint8))
    (tmp_path / "in/corrupt.svs").write_text("half a download")
    rows += [[f"in/{name}.svs"] for name in (MARKUP_NAME, "blank", "corrupt")]
    with open(tmp_path / "manifest.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return tmp_path


def read_rows_by_name(path):
    with open(path, newline="") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_inspect_reports_groups_issues_and_reference_and_suggested_command_runs(cohort, page):
    assert run_cli("inspect", "--manifest", "manifest.csv", "-o", "qc", cwd=cohort).returncode == 0
    rows = read_rows_by_name(cohort / "qc/slides.csv")
    statuses = [rows[name]["status"] for name in (f"'{MARKUP_NAME}", "corrupt", "blank")]
    assert statuses == ["refused", "refused", "doubtful"]
    groups_by_site = [{rows[f"{site}{seed}"]["group"] for seed in range(4)} for site in STRENGTH_BY_SITE]
    assert [len(groups) for groups in groups_by_site] == [1, 1, 1]
    assert len(set.union(*groups_by_site)) == 3

    page.goto((cohort / "qc/index.html").as_uri())
    suggested_name = page.locator("#suggested").text_content()
    assert suggested_name[:-1] == "normal"
    assert float(rows[suggested_name]["distance"]) == 0
    reference = wsinorm.fit(cohort / f"in/{suggested_name}.svs")
    assert wsinorm.Profile.load(cohort / "qc/reference.json") == reference
    assert page.locator("main p").first.get_attribute("id") == "confounded"
    assert page.locator("#site b").text_content() == "Color goes with the site."
    assert page.locator(".odd h3").first.text_content() == MARKUP_NAME
    assert page.locator(".odd article").first.locator("img").count() == 2
    assert "wsinorm_stains" in page.locator(".odd article").first.locator("p.advice").text_content()
    assert page.locator(".tried tbody tr").last.locator("img").count() == 4
    assert reference.digest in page.locator("#methods").text_content()
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert all(url.startswith(("data:", page.url)) for url in page.requested)

    rows[f"'{MARKUP_NAME}"]["wsinorm_stains"] = "hdab"
    columns = list(rows.pop("corrupt"))
    with open(cohort / "qc/slides.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows.values())
    arguments = shlex.split(page.locator("#command").text_content())[1:]
    result = run_cli(*arguments, "--lossless", cwd=cohort)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("fitted again") == 1
    expected = wsinorm.normalize(create_tissue_image(320, 320, 0, strength=STRENGTH_BY_SITE["dark"]), reference)
    assert np.array_equal(read_output_levels(cohort / "normalized/dark0.svs")[0], expected)
    assert (cohort / f"normalized/{MARKUP_NAME}.svs").exists()

    edited_table = (cohort / "qc/slides.csv").read_bytes()
    assert "never replaced" in run_cli("inspect", "--manifest", "manifest.csv", "-o", "qc", cwd=cohort).stderr
    assert (cohort / "qc/slides.csv").read_bytes() == edited_table


@pytest.mark.slow
def test_cached_fit_is_reused_only_for_unchanged_slide(cohort):
    slides = [cohort / f"in/{site}0.svs" for site in STRENGTH_BY_SITE]
    directory = cohort / "qc"
    with Client(
        n_workers=1, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address="127.0.0.1:0"
    ) as client:
        assert run_cli("inspect", *slides, "-o", directory, "--scheduler", client.scheduler.address).returncode == 0
        assert "fit" in client.cluster.scheduler.task_prefixes
    original_times = get_file_stamps(directory / "profiles")
    original_reference = wsinorm.Profile.load(directory / "reference.json")

    changed_image = create_tissue_image(320, 320, 9, strength=1.0)
    write_slide(slides[1], changed_image)
    wsinorm.fit(slides[2]).save(directory / "profiles/pale0.json")
    outputs = [outcome.output for outcome in wsinorm.normalize_cohort(slides, cohort / "out", profiles=directory)]
    pale_image = create_tissue_image(320, 320, 0, strength=STRENGTH_BY_SITE["pale"])
    assert np.array_equal(read_output_levels(outputs[0])[0], wsinorm.normalize(pale_image, source=slides[2]))
    assert np.array_equal(read_output_levels(outputs[1])[0], wsinorm.normalize(changed_image))
    outcomes = wsinorm.normalize_cohort(slides, cohort / "macenko", method="macenko", profiles=directory)
    assert "another method" in outcomes[0].cause

    assert "has changed" in run_cli("inspect", *slides, "-o", directory, "--overwrite").stderr
    assert get_file_stamps(directory / "profiles")["dark0.json"] == original_times["dark0.json"]
    assert wsinorm.Profile.load(directory / "profiles/normal0.json") == wsinorm.fit(changed_image)
    assert wsinorm.Profile.load(directory / f"reference-{original_reference.digest}.json") == original_reference
    with pytest.raises(wsinorm.WsinormError, match="not an output directory of `wsinorm inspect`"):
        wsinorm.normalize_cohort(slides, cohort / "unused", profiles=cohort / "in")


@pytest.mark.slow
def test_unowned_profile_is_not_overwritten(cohort):
    profile_path = cohort / "qc/profiles/pale0.json"
    profile_path.parent.mkdir(parents=True)
    wsinorm.fit(create_tissue_image()).save(profile_path)
    assert run_cli("inspect", cohort / "in/pale0.svs", "-o", cohort / "qc").returncode == 1
    assert wsinorm.Profile.load(profile_path) == wsinorm.fit(create_tissue_image())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("normal0", []), ("blank", []), ("normal0", ["--stains", "2"])])
def test_single_slide_produces_page_and_profile(cohort, page, name, options):
    assert run_cli("inspect", cohort / f"in/{name}.svs", "-o", cohort / "qc", *options).returncode == 0
    page.goto((cohort / "qc/index.html").as_uri())
    assert ("--reference" in page.locator("#command").text_content()) == (name != "blank")
    assert os.listdir(cohort / "qc/profiles") == [f"{name}.json"]


def test_inspect_cohort_writes_files_and_returns_results_without_printing(cohort, capsys):
    directory = cohort / "qc"
    inspection = inspect_cohort([], directory, manifest=cohort / "manifest.csv", label_column="Site")

    statuses = {result.name: result.status for result in inspection.results}
    assert [statuses[name] for name in ("normal0", "blank", "corrupt")] == ["sound", "doubtful", "refused"]
    assert inspection.associations["label"].class_count == len(STRENGTH_BY_SITE)
    assert inspection.associations["label"].is_significant
    assert inspection.reference_slide.name.startswith("normal")
    assert wsinorm.Profile.load(directory / "reference.json") == inspection.reference
    assert len(read_rows_by_name(directory / "slides.csv")) == len(statuses)
    assert 'id="confounded"' in (directory / "index.html").read_text()
    assert capsys.readouterr() == ("", "")


def test_inspect_cohort_with_new_reference_backs_up_previous_reference(cohort):
    first = inspect_cohort(cohort / "in/pale0.svs", cohort / "qc")
    assert first.previous_reference_path is None

    second = inspect_cohort(cohort / "in/pale0.svs", cohort / "qc", reference=cohort / "in/dark0.svs")
    assert second.reference == wsinorm.fit(cohort / "in/dark0.svs")
    assert second.results[0].distance > 0
    assert wsinorm.Profile.load(second.previous_reference_path) == first.reference


def test_inspect_cohort_with_unknown_column_raises_before_writing(cohort):
    with pytest.raises(MissingColumnError) as caught:
        inspect_cohort([], cohort / "qc", manifest=cohort / "manifest.csv", site_column="hospital")
    assert caught.value.parameter == "site_column"
    assert not (cohort / "qc").exists()


def test_labels_independent_of_color_are_rarely_significant():
    """Each patient has three slides with one color and one label, which would leak the label."""
    rng = np.random.default_rng(0)
    patients = [str(index // 3) for index in range(60)]
    significant_count = 0
    for _ in range(40):
        colors = rng.normal(0, 5, (20, 3, 3)).repeat(3, axis=0) + rng.normal(0, 0.1, (60, 3, 3))
        labels = list(rng.permutation(["a", "b"] * 10).repeat(3))
        if measure_association("label", colors, labels, patients).is_significant:
            significant_count += 1
    assert significant_count <= 6
    assert measure_association("label", colors, ["a"] * 57 + ["b"] * 3, patients).accuracy is None


def test_unimodal_colors_form_one_cluster():
    colors = np.random.default_rng(0).normal(50, 1.5, (3000, 3, 3))
    assert not cluster_slides(colors).any()

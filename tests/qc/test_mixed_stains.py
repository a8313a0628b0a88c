"""The inspection, the report, the viewer and the PyTorch classes on an archive with mixed stains."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers.archive import STAIN_SETS, archive, create_image, fitted_settings, read_column  # noqa: F401
from helpers.slides import read_output_levels

import wsinorm
from wsinorm.cli import main
from wsinorm.color.pixels import Pixels
from wsinorm.methods.settings import FitOptions
from wsinorm.qc.view.catalog import SlideCatalog
from wsinorm.qc.view.server import Viewer

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("archive")


def run_next_command(inspection, options=""):
    return main(shlex.split(f"{inspection.command} --lossless {options}")[1:])


def normalize_stated(name, he_reference=None):
    reference = he_reference if name == "he" else None
    return wsinorm.normalize(create_image(name), reference, stains=STAIN_SETS[name])


def test_next_command_of_auto_inspection_reuses_every_fit(fitted_settings):
    inspection = wsinorm.inspect_cohort(["slides", "ihc-ref.tiff"], "qc", stains="auto")
    assert [result.name for result in inspection.candidates] == ["he"]
    assert read_column("qc/slides.csv", "stain_set") == STAIN_SETS | {"ihc-ref": "hdab"}
    assert "2 slides as <code>hdab</code>" in Path("qc/index.html").read_text(encoding="utf-8")
    fitted_settings.clear()
    assert wsinorm.inspect_cohort(["slides", "ihc-ref.tiff"], "qc", stains="auto").command == inspection.command
    assert run_next_command(inspection) == 0
    assert not fitted_settings
    for name in STAIN_SETS:
        assert np.array_equal(read_output_levels(f"normalized/{name}.svs")[0], normalize_stated(name, "slides/he.tiff"))


def test_default_inspection_advises_auto_which_works():
    inspection = wsinorm.inspect_cohort("slides", "qc")
    html = Path("qc/index.html").read_text(encoding="utf-8")
    assert "refuses 3 slides with another stain" in html
    assert "--stains hdab" not in html + Path("qc/slides.csv").read_text(encoding="utf-8")
    assert read_column("qc/slides.csv", "stain_set") == STAIN_SETS | {"pas": "pas"}
    assert run_next_command(inspection, "--stains auto") == 0
    assert read_column("normalized/summary.csv", "stain_set") == STAIN_SETS


def test_stated_fit_in_inspection_is_not_taken_as_recognized():
    wsinorm.inspect_cohort("slides", "qc", stains="hdab")
    outcomes = wsinorm.normalize_cohort("slides", "out", stains="auto", profiles="qc")
    assert [outcome.stain_set for outcome in outcomes] == list(STAIN_SETS.values())


def test_recognized_fit_in_inspection_does_not_bypass_default_check():
    wsinorm.inspect_cohort("slides/ihc.tiff", "qc", stains="auto")
    [outcome] = wsinorm.normalize_cohort("slides/ihc.tiff", "out", profiles="qc")
    assert 'stains="auto"' in outcome.cause


def test_slide_that_is_not_he_is_never_the_he_reference():
    inspection = wsinorm.inspect_cohort("slides/ihc.tiff", "stated", stains="he")
    assert "not-he" in inspection.results[0].profile.flags
    assert inspection.reference is None
    inspection = wsinorm.inspect_cohort("slides/ihc.tiff", "auto", stains="auto")
    assert inspection.reference is None
    assert run_next_command(inspection, "-o from-auto") == 0

    # An H-DAB reference would make the next command treat the refused slide as H-DAB.
    Path("manifest.csv").write_text("path,wsinorm_stains\nslides/ihc.tiff,hdab\nslides/special.tiff,\n")
    inspection = wsinorm.inspect_cohort([], "qc", manifest="manifest.csv")
    assert run_next_command(inspection) == 1
    assert read_column("normalized/summary.csv", "status") == {"ihc": "done", "special": "failed"}


@pytest.mark.parametrize("stains", ["other", "pas"])
def test_stain_set_works_from_inspection_to_report(stains):
    inputs = ["slides/pas.tiff", "slides/special.tiff"]
    inspection = wsinorm.inspect_cohort(inputs, "qc", stains=stains)
    assert run_next_command(inspection) == 0
    expected = wsinorm.normalize(create_image("pas"), inspection.reference)
    assert np.array_equal(read_output_levels("normalized/pas.svs")[0], expected)
    assert Path(f"normalized/reference-{stains}.json").exists()
    assert [entry.stain_set for entry in wsinorm.write_report("normalized", "report.html")] == [stains] * 2
    assert main(["info", "normalized/pas.svs"]) == 0
    assert main(["separate", *inputs, "-o", "densities", "--stains", stains]) == 0
    assert main(["evaluate", *inputs, "-o", "study", "--stains", stains, "--methods", "rfcc,macenko"]) == 0


def test_report_names_stain_sets_without_a_warning_about_references():
    wsinorm.normalize_cohort("slides", "out", stains="auto")
    entries = wsinorm.write_report("out", "report.html")
    assert {Path(entry.name).stem: entry.stain_set for entry in entries} == STAIN_SETS
    html = Path("report.html").read_text(encoding="utf-8")
    assert "recognized as hdab" in html
    assert "2 slides were background-balanced" in html
    assert "different references" not in html


def test_viewer_normalizes_each_slide_as_recognized():
    catalog = SlideCatalog(["slides"], None, "he-ref.tiff", False, FitOptions(stains="auto"))
    for name, stain_set in STAIN_SETS.items():
        query = {"slide": f"{name}.tiff", "reference": catalog.reference, "method": "rfcc"}
        assert json.loads(Viewer(catalog).describe_fit(query).body)["recognized"] == stain_set
        assert catalog.get_fit_settings(f"{name}.tiff", "rfcc").stain_set == stain_set
        normalizer = catalog.get_normalizer(*query.values())
        assert np.array_equal(normalizer(Pixels(create_image(name))), normalize_stated(name, "he-ref.tiff"))

    catalog = SlideCatalog(["slides"], None, None, False, FitOptions())
    with pytest.raises(wsinorm.StainMismatchError, match='Pass stains="auto"'):
        catalog.get_normalizer("ihc.tiff", "default", "rfcc")


def test_patches_recognize_each_slide_or_follow_the_inspection():
    pytest.importorskip("torch")
    from wsinorm.torch import Patches

    with pytest.raises(wsinorm.InputError, match='Pass stains="auto"'):
        Patches("slides", 64)
    wsinorm.inspect_cohort("slides", "qc", stains="auto")
    for options in ({"stains": "auto"}, {"sources": "qc"}):
        data = Patches("slides", 64, reference="he-ref.tiff", **options)
        assert data.stain_sets == list(STAIN_SETS.values())
        for name, end_index in zip(STAIN_SETS, np.cumsum(data.counts), strict=True):
            item = data[end_index - 1]
            x, y = item["xy"].tolist()
            expected = normalize_stated(name, "he-ref.tiff")[y : y + 64, x : x + 64]
            assert np.array_equal(item["image"].permute(1, 2, 0), expected)


def test_transforms_accept_mixed_stains():
    torch = pytest.importorskip("torch")
    from wsinorm.torch import Augment, Normalize

    names = ["ihc", "he"]
    batch = torch.from_numpy(np.stack([create_image(name) for name in names])).permute(0, 3, 1, 2)
    expected = [normalize_stated(name, "he-ref.tiff") for name in names]
    transform = Normalize("he-ref.tiff", stains="auto")
    for source in (None, [wsinorm.fit(create_image(name), stains="auto") for name in names]):
        assert np.array_equal(transform(batch, source=source).permute(0, 2, 3, 1), expected)

    Path("manifest.csv").write_text("path,wsinorm_stains\n" + "".join(f"slides/{n}.tiff,auto\n" for n in STAIN_SETS))
    inspection = wsinorm.inspect_cohort([], "qc", manifest="manifest.csv")
    for result in inspection.results:
        assert not torch.equal(Augment(0.5, cohort="qc")(batch, source=result.profile), batch)

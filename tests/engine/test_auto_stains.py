"""stains="auto" gives each slide the pixels that it gets when its stain set is stated."""

import inspect
import json
import shlex
from pathlib import Path

import dask.array
import numpy as np
import pytest
from distributed import Client, LocalCluster
from helpers.archive import STAIN_SETS, archive, create_image, fitted_settings, read_column  # noqa: F401
from helpers.slides import get_file_stamps, read_output_levels, write_slide
from PIL import Image

import wsinorm
from wsinorm.cli import main
from wsinorm.engine import auto_stains, blocks, prepare
from wsinorm.engine.arguments import CohortOptions
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.methods.settings import FitOptions

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("archive")

RUN_AUTO = "normalize slides -o out --stains auto"


def run_command(command):
    return main(shlex.split(command))


def read_pixels(path):
    return read_output_levels(path)[0]


def normalize_stated(name, **options):
    return wsinorm.normalize(create_image(name), stains=STAIN_SETS[name], **options)


def assert_stated_pixels(directory="out", **options_by_name):
    for name in STAIN_SETS:
        expected = normalize_stated(name, **options_by_name.get(name, {}))
        assert np.array_equal(read_pixels(f"{directory}/{name}.zarr"), expected), name


def write_manifest(*lines):
    Path("manifest.csv").write_text("\n".join(lines))
    return "manifest.csv"


def test_mixed_archive_has_stated_pixels_and_reports_each_stain_set(capsys):
    assert run_command(f"{RUN_AUTO} --json") == 0
    json_lines, log = capsys.readouterr()
    assert_stated_pixels()
    assert {Path(row["input"]).stem: row["stain_set"] for row in map(json.loads, json_lines.splitlines())} == STAIN_SETS
    assert read_column("out/summary.csv", "stain_set") == STAIN_SETS
    assert "MPx/s, as hdab" in log
    assert "2 as other" in log
    for name, stain_set in STAIN_SETS.items():
        assert run_command(f"info out/{name}.zarr --json") == 0
        info = json.loads(capsys.readouterr().out)
        assert (info["stain_set"], info["recognized"]) == (stain_set, True)
    assert run_command("verify out") == 0


def test_he_slide_is_fitted_once_and_creates_no_other_reference(fitted_settings, monkeypatch):
    get_builtin_reference = auto_stains.get_builtin_reference

    def get_he_reference(name, settings):
        assert settings.stain_set == "he"
        return get_builtin_reference(name, settings)

    monkeypatch.setattr(auto_stains, "get_builtin_reference", get_he_reference)
    [outcome] = wsinorm.normalize_cohort("slides/he.tiff", "out", stains="auto")
    assert outcome.status == "done"
    assert len(fitted_settings) == 1
    assert [path.name for path in Path("out").glob("*.json")] == ["reference.json"]


@pytest.mark.parametrize("name", ["he", "ihc"])
def test_reference_applies_only_to_its_own_stain_set(name):
    assert run_command(f"{RUN_AUTO} --reference {name}-ref.tiff") == 0
    assert_stated_pixels(**{name: {"reference": f"{name}-ref.tiff"}})
    assert not np.array_equal(read_pixels(f"out/{name}.zarr"), normalize_stated(name))
    expected_files = {"reference.json", "reference-hdab.json", "reference-other.json"}
    assert {path.name for path in Path("out").glob("*.json")} == expected_files


def test_builtin_reference_name_applies_to_every_stain_set():
    assert run_command(f"{RUN_AUTO} --reference dark") == 0
    assert_stated_pixels(**{name: {"reference": "dark"} for name in STAIN_SETS})


def test_reference_that_no_slide_could_use_is_refused():
    reference = wsinorm.fit("ihc-ref.tiff", stains="hed")
    with pytest.raises(wsinorm.ProfileMismatchError, match="stain set hed"):
        wsinorm.normalize_cohort("slides", "out", reference, stains="auto")


def test_later_run_gets_directory_references_for_unstated_stain_sets():
    assert run_command("normalize slides/ihc.tiff -o out --stains auto --reference ihc-ref.tiff") == 0
    write_slide("slides/new.tiff", create_image("ihc", 2))
    assert run_command(RUN_AUTO) == 0
    expected = wsinorm.normalize(create_image("ihc", 2), "ihc-ref.tiff", stains="hdab")
    assert np.array_equal(read_pixels("out/new.zarr"), expected)


@pytest.mark.parametrize(("name", "file_name"), [("he", "reference.json"), ("ihc", "reference-hdab.json")])
def test_other_reference_is_refused_before_any_write(name, file_name, capsys):
    assert run_command(f"{RUN_AUTO}") == 0
    stamps = get_file_stamps("out")
    capsys.readouterr()
    assert run_command(f"{RUN_AUTO} --reference {name}-ref.tiff") == 1
    assert get_file_stamps("out") == stamps
    message = capsys.readouterr().err
    assert f"out/{file_name}" in message
    assert run_command(message.splitlines()[-1].removeprefix("wsinorm ")) == 0

    assert run_command(f"{RUN_AUTO} --reference {name}-ref.tiff --overwrite") == 0
    assert_stated_pixels(**{name: {"reference": f"{name}-ref.tiff"}})


def test_reference_that_a_concurrent_run_stores_is_not_mixed_with_another(monkeypatch):
    other_reference = wsinorm.fit("ihc-ref.tiff", stains="hdab")
    fit_slide = prepare.fit_slide

    def store_reference_and_fit(*arguments):
        other_reference.save("out/reference-hdab.json")
        return fit_slide(*arguments)

    monkeypatch.setattr(prepare, "fit_slide", store_reference_and_fit)
    [outcome] = wsinorm.normalize_cohort("slides/ihc.tiff", "out", stains="auto")
    assert "reference-hdab.json" in outcome.cause
    assert not Path("out/ihc.zarr").exists()


def test_parts_equal_one_run():
    for part in ("2/3", "1/3", "3/3"):
        assert run_command(f"{RUN_AUTO} --reference ihc-ref.tiff --part {part}") == 0
    assert_stated_pixels(ihc={"reference": "ihc-ref.tiff"})
    assert read_column("out/summary.csv", "stain_set") == STAIN_SETS


@pytest.mark.parametrize("options", [{}, {"pooled": True}, {"format": "png"}], ids=str)
def test_second_run_skips_without_reading_pixels(options, monkeypatch):
    wsinorm.normalize_cohort("slides", "out", stains="auto", **options)
    monkeypatch.setattr("wsinorm.engine.fit.create_thumbnail", None)
    outcomes = wsinorm.normalize_cohort("slides", "out", stains="auto", **options)
    assert [(outcome.status, outcome.stain_set) for outcome in outcomes] == [
        ("skipped", stain_set) for stain_set in STAIN_SETS.values()
    ]


def test_interrupted_run_resumes_without_a_fit(fitted_settings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "write_block", None)
        assert run_command(RUN_AUTO) == 1
    fitted_settings.clear()
    actions = [result.action for result in wsinorm.normalize_cohort("slides", "out", stains="auto", dry_run=True)]
    assert set(actions) == {"resume"}
    assert run_command(RUN_AUTO) == 0
    assert not fitted_settings
    assert_stated_pixels()


def test_stated_stain_set_does_not_count_as_recognized():
    wsinorm.normalize_cohort("slides/he.tiff", "out", stains="hdab")
    [outcome] = wsinorm.normalize_cohort("slides/he.tiff", "out", stains="auto")
    assert "stains was hdab and is now auto" in outcome.cause
    [outcome] = wsinorm.normalize_cohort("slides/he.tiff", "out", stains="auto", overwrite=True)
    assert (outcome.status, outcome.stain_set) == ("done", "he")


def test_recognized_output_satisfies_stated_run_and_survives_default_run():
    wsinorm.normalize_cohort("slides", "out", stains="auto")
    assert wsinorm.normalize_cohort("slides/ihc.tiff", "out", stains="hdab")[0].status == "skipped"
    he_outcome, ihc_outcome, *_ = wsinorm.normalize_cohort("slides", "out")
    assert he_outcome.status == "skipped"
    assert 'stains="auto"' in ihc_outcome.cause
    assert set(read_column("out/summary.csv", "status").values()) == {"done"}


def test_cohort_remedy_works_and_keeps_he_outputs(capsys):
    assert run_command("normalize slides -o out") == 1
    causes = read_column("out/summary.csv", "cause")
    for name, stains in [("ihc", "hdab"), ("pas", "pas"), ("special", "other")]:
        assert "--stains auto" in causes[name]
        assert f"wsinorm_stains to {stains}" in causes[name]
        assert causes[name].count("--stains") == 1
    assert "--stains hdab" not in capsys.readouterr().err
    stamps = get_file_stamps("out/he.zarr")
    assert run_command(RUN_AUTO) == 0
    assert get_file_stamps("out/he.zarr") == stamps
    assert set(read_column("out/summary.csv", "status").values()) == {"done"}


def test_single_output_is_advised_its_own_stain_set():
    with pytest.raises(wsinorm.StainMismatchError, match='stains="hdab"'):
        wsinorm.normalize_slide("slides/ihc.tiff", "ihc.zarr")
    assert wsinorm.normalize_slide("slides/ihc.tiff", "ihc.zarr", stains="auto").stain_set == "hdab"


def test_image_that_no_stain_set_suits_is_refused():
    write_slide("slides/dark.tiff", create_image("dark"))
    assert run_command(RUN_AUTO) == 1
    statuses = read_column("out/summary.csv", "status")
    assert statuses == {"dark": "failed"} | dict.fromkeys(STAIN_SETS, "done")
    assert "--stains" not in read_column("out/summary.csv", "cause")["dark"]


def test_dry_run_predicts_stain_sets_and_writes_nothing():
    results = wsinorm.normalize_cohort("slides", "out", stains="auto", dry_run=True)
    assert [(result.action, result.stain_set) for result in results] == [("write", s) for s in STAIN_SETS.values()]
    assert not Path("out").exists()


def test_manifest_rows_select_auto():
    manifest = write_manifest("path,wsinorm_stains", *(f"slides/{name}.tiff,Auto" for name in STAIN_SETS))
    assert run_command(f"normalize --manifest {manifest} -o out --reference he-ref.tiff") == 0
    assert_stated_pixels(he={"reference": "he-ref.tiff"})


def test_manifest_rows_override_auto():
    manifest = write_manifest(
        "path,wsinorm_stains,wsinorm_reference",
        "slides/he.tiff,,he-ref.tiff",
        "slides/ihc.tiff,hdab,",
        "slides/pas.tiff,pas,",
    )
    assert run_command(f"normalize --manifest {manifest} -o out --stains auto --reference ihc-ref.tiff") == 0
    assert np.array_equal(read_pixels("out/he.zarr"), normalize_stated("he", reference="he-ref.tiff"))
    assert np.array_equal(read_pixels("out/ihc.zarr"), normalize_stated("ihc", reference="ihc-ref.tiff"))
    assert np.array_equal(read_pixels("out/pas.zarr"), wsinorm.normalize(create_image("pas"), stains="pas"))


def test_control_applies_only_to_immunostains():
    assert run_command(f"{RUN_AUTO} --control ihc-ref.tiff") == 0
    assert_stated_pixels(ihc={"control": "ihc-ref.tiff"})
    assert not np.array_equal(read_pixels("out/ihc.zarr"), normalize_stated("ihc"))
    with pytest.raises(wsinorm.ProfileMismatchError, match="control has the stain set he"):
        wsinorm.normalize_cohort("slides", "out", stains="auto", control="he-ref.tiff")


def test_source_is_recognized_for_all_inputs():
    assert (
        run_command("normalize slides/ihc.tiff -o out --stains auto --source ihc-ref.tiff --reference he-ref.tiff") == 0
    )
    assert np.array_equal(read_pixels("out/ihc.zarr"), normalize_stated("ihc", source="ihc-ref.tiff"))


def test_pooled_slides_get_one_fit_for_each_stain_set():
    assert run_command("normalize slides he-ref.tiff ihc-ref.tiff -o out --stains auto --fit pooled") == 0
    members = {"he": "he-ref.tiff", "ihc": "ihc-ref.tiff", "pas": "slides/special.tiff", "special": "slides/pas.tiff"}
    sources = {
        name: {"source": wsinorm.fit([f"slides/{name}.tiff", other], stains=STAIN_SETS[name])}
        for name, other in members.items()
    }
    assert_stated_pixels(**sources)


def test_pooled_fit_is_not_applied_to_a_slide_with_another_stain():
    assert run_command("normalize slides he-ref.tiff -o out --fit pooled") == 1
    statuses = read_column("out/summary.csv", "status")
    assert [name for name, status in statuses.items() if status == "done"] == ["he-ref", "he"]
    assert run_command("normalize slides he-ref.tiff -o out --fit pooled --stains auto") == 0


def test_pooled_patches_are_recognized_together():
    Path("patches").mkdir()
    for left in range(0, 600, 100):
        Image.fromarray(create_image("ihc")[140:340, left : left + 100]).save(f"patches/{left}.png")
    outcomes = wsinorm.normalize_cohort("patches", "out", stains="auto", pooled=True)
    for outcome, stated in zip(
        outcomes, wsinorm.normalize_cohort("patches", "stated", stains="hdab", pooled=True), strict=True
    ):
        assert outcome.stain_set == "hdab"
        assert np.array_equal(Image.open(outcome.output), Image.open(stated.output))


@pytest.mark.slow
def test_dask_cluster_gives_stated_pixels():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 2}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **options) as cluster, Client(cluster):
        wsinorm.normalize_cohort("slides", "out", "ihc-ref.tiff", stains="auto")
        wsinorm.normalize_cohort("slides", "images", "ihc-ref.tiff", stains="auto", format="png")
        assert "fit" in cluster.scheduler.task_prefixes
    assert_stated_pixels(ihc={"reference": "ihc-ref.tiff"})
    assert read_column("images/summary.csv", "stain_set") == STAIN_SETS


@pytest.mark.parametrize("name", STAIN_SETS)
def test_array_functions_and_open_recognize_the_image(name):
    image = create_image(name)
    expected = normalize_stated(name)
    assert np.array_equal(wsinorm.normalize(image, stains="auto"), expected)
    assert np.array_equal(
        wsinorm.normalize(dask.array.from_array(image, chunks=256), stains="auto").compute(), expected
    )
    assert np.array_equal(wsinorm.normalize(image, source=wsinorm.fit(image, stains="auto")), expected)
    with wsinorm.open(f"slides/{name}.tiff", stains="auto") as slide:
        assert slide.stain_set == STAIN_SETS[name]
        assert np.array_equal(slide.read_array((0, 0), 0, slide.dimensions), expected)


def test_each_image_of_a_batch_is_recognized():
    batch = np.stack([create_image("ihc"), create_image("he")])
    expected = [normalize_stated("ihc"), normalize_stated("he", reference="he-ref.tiff")]
    for source in ("each", ["slides/ihc.tiff", wsinorm.fit(batch[1])]):
        assert np.array_equal(wsinorm.normalize(batch, "he-ref.tiff", source, stains="auto"), expected)
    with pytest.raises(wsinorm.StainMismatchError, match=r'image 0 of the batch: .*\. Pass stains="auto"'):
        wsinorm.normalize(batch, source="each")


def test_fit_pools_one_stain_set_only(capsys):
    assert run_command("fit slides/ihc.tiff ihc-ref.tiff --stains auto -o ihc.json") == 0
    assert "as hdab" in capsys.readouterr().err
    assert wsinorm.Profile.load("ihc.json") == wsinorm.fit(["slides/ihc.tiff", "ihc-ref.tiff"], stains="hdab")
    with pytest.raises(wsinorm.ProfileMismatchError, match="2 other, 1 he, 1 hdab"):
        wsinorm.fit("slides", stains="auto")


@pytest.mark.parametrize("command", ["separate", "evaluate"])
def test_command_without_a_meaning_for_auto_says_so(command, capsys):
    assert run_command(f"{command} slides -o out --stains auto") == 1
    assert "--stains auto does not apply" in capsys.readouterr().err
    assert run_command(f"{command} slides/he.tiff slides/ihc.tiff -o out") == 1
    assert "--stains auto" not in capsys.readouterr().err


def test_normalizer_for_one_stain_set_refuses_auto():
    with pytest.raises(wsinorm.InvalidArgumentError, match="a single stain set is required"):
        Normalizer.from_options(fit_options=FitOptions(stains="auto"))


def test_summary_of_a_previous_version_gains_the_column():
    Path("out").mkdir()
    Path("out/summary.csv").write_text("name,status,cause,flags,seconds,input,stains\nihc.zarr,pending,,,,,Ki-67,x\n")
    assert run_command(RUN_AUTO) == 0
    assert read_column("out/summary.csv", "stain_set") == STAIN_SETS
    assert read_column("out/summary.csv", "stains")["ihc"] == "Ki-67"


def test_overloads_list_every_keyword_of_normalize_cohort():
    parameters = inspect.signature(wsinorm.normalize_cohort).parameters.values()
    annotations = {item.name: item.annotation for item in parameters if item.kind == item.KEYWORD_ONLY}
    assert annotations == CohortOptions.__annotations__ | {"dry_run": bool}

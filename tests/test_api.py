"""What holds for the public interface as a whole."""

import doctest
import inspect
import io
import logging
import os
import pickle
import subprocess
import sys
import typing
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers.slides import create_tissue_image, get_file_stamps, run_cli, write_slide
from PIL import Image

import wsinorm
import wsinorm.classify
import wsinorm.evaluate
from wsinorm import WsinormError, WsinormWarning
from wsinorm.methods.phantom import draw_phantom

FUNCTIONS = [getattr(wsinorm, name) for name in wsinorm.__all__ if name[0].islower()]
FUNCTIONS += [wsinorm.classify.train, wsinorm.classify.apply, wsinorm.evaluate.compare]
BLANK_IMAGE = np.full((300, 300, 3), 240, np.uint8)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("slides", "patches", "images", "masks"):
        os.mkdir(directory)
    for seed, name in enumerate(("slide.svs", "ref.svs", "slides/a.svs")):
        write_slide(name, create_tissue_image(512, 512, seed))
    Image.fromarray(create_tissue_image(512, 512)[128:384, 128:384]).save("patches/0.png")


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_parameters_are_typed_and_documented_and_example_runs(function):
    parameters, hints = inspect.signature(function).parameters, typing.get_type_hints(function)
    for name, parameter in parameters.items():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert "Any" not in str(hints[name])
        assert f"\n{name} : " in function.__doc__
    for seed in range(2) if '"images"' in function.__doc__ else ():
        phantom = draw_phantom(320, seed=seed, margin=0.05)
        Image.fromarray(phantom.image).save(f"images/{seed}.png")
        Image.fromarray(phantom.epithelium * np.uint8(255)).save(f"masks/{seed}.png")
    names = {"wsinorm": wsinorm, "np": np, "Image": Image, "Path": Path}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, function.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize(
    "call",
    [
        lambda: wsinorm.fit(BLANK_IMAGE),
        lambda: wsinorm.normalize(BLANK_IMAGE),
        lambda: wsinorm.normalize(create_tissue_image(), source=BLANK_IMAGE),
        lambda: wsinorm.separate(BLANK_IMAGE),
        lambda: wsinorm.open("glass.tiff"),
        lambda: wsinorm.normalize_slide("glass.tiff", "a.zarr"),
        lambda: wsinorm.separate_slide("glass.tiff", "a.zarr"),
        lambda: wsinorm.normalize_cohort(["glass.tiff", "slide.svs"], "out"),
    ],
)
def test_flag_is_a_warning_at_callers_line(call):
    write_slide("glass.tiff", BLANK_IMAGE)
    with pytest.warns(WsinormWarning, match="^blank: no tissue") as caught:
        call()
    assert [warning.filename for warning in caught if warning.category is WsinormWarning] == [__file__]


def test_mapping_flag_warns_and_clean_image_does_not():
    with pytest.warns(WsinormWarning) as caught:
        wsinorm.normalize(create_tissue_image(strength=0.15), "dark")
    assert any(str(warning.message).startswith("gain-limited") for warning in caught)
    with warnings.catch_warnings():
        warnings.simplefilter("error", WsinormWarning)
        wsinorm.normalize(create_tissue_image())


def test_informational_flag_does_not_warn():
    marked = create_tissue_image().copy()
    marked[200:260] = (20, 90, 60)
    with warnings.catch_warnings():
        warnings.simplefilter("error", WsinormWarning)
        assert wsinorm.fit(marked).flags == ("ink",)


def test_error_names_argument_in_python_and_option_on_command_line():
    Path("a --mpp.png").write_text("not ours")
    with pytest.raises(WsinormError, match=r"Pass overwrite=True to replace it"):
        wsinorm.normalize_slide("slide.svs", "a --mpp.png")
    with pytest.raises(WsinormError, match=r"a --mpp\.png: "):
        wsinorm.normalize_slide("slide.svs", "a --mpp.png")
    assert "Pass --overwrite to" in run_cli("normalize", "slide.svs", "-o", "a --mpp.png").stderr
    with pytest.raises(WsinormError, match=r"^chunk_size cannot be 5"):
        wsinorm.normalize_slide("slide.svs", "a.zarr", chunk_size=5)
    with pytest.raises(WsinormError, match='pass stains="he"'):
        wsinorm.fit(create_tissue_image()[..., ::-1])
    [outcome] = wsinorm.normalize_cohort("patches", "out", mpp=1)
    assert outcome.cause.endswith("Give source_mpp.")


@pytest.mark.parametrize(
    "conflicting_option", [{"method": "macenko"}, {"stains": "hdab"}, {"stains": 3}, {"survey": "all"}]
)
def test_argument_that_contradicts_a_given_profile_is_an_error(conflicting_option):
    (profile := wsinorm.fit(create_tissue_image())).save("a.json")
    for source_profile in (profile, "a.json"):
        for call in (
            wsinorm.separate,
            wsinorm.normalize,
            lambda rgb, source, **options: wsinorm.fit([source], **options),
        ):
            with pytest.raises(WsinormError, match=f"so {next(iter(conflicting_option))} cannot apply"):
                call(create_tissue_image(), source=source_profile, **conflicting_option)
    assert wsinorm.fit(profile, method="rfcc", stains="he") == profile


def test_normalize_slide_rejects_directory():
    with pytest.raises(WsinormError, match="Call normalize_cohort"):
        wsinorm.normalize_slide("slides", "out")
    assert not os.path.exists("out")


def test_results_have_public_types_and_reprs():
    slide, outcome = wsinorm.open("slide.svs"), wsinorm.normalize_slide("slide.svs", "a.zarr")
    results = [slide, outcome, wsinorm.verify("a.zarr"), next(slide.patches()), slide.profile]
    results += [wsinorm.inspect_cohort("slides", "qc"), *wsinorm.normalize_cohort("slides", "out", dry_run=True)]
    for result in results:
        assert type(result) is getattr(wsinorm, type(result).__name__)
        assert type(result).__name__ in repr(result) and len(repr(result)) < 500
    assert np.array_equal(Image.open(io.BytesIO(slide._repr_png_())), wsinorm.normalize(create_tissue_image(512, 512)))
    assert all(word in slide.profile._repr_html_() for word in ("hematoxylin", "eosin", "<svg"))
    assert "no tissue was found" in wsinorm.fit(BLANK_IMAGE)._repr_html_()


def test_examples_of_pytorch_classes_run():
    module = pytest.importorskip("wsinorm.torch", exc_type=ImportError)
    for name in module.__all__:
        [example] = [
            candidate for candidate in doctest.DocTestFinder().find(getattr(module, name), name) if candidate.examples
        ]
        example.globs |= {"np": np, "Image": Image}
        assert doctest.DocTestRunner().run(example).failed == 0


def test_dry_run_returns_actions_and_writes_nothing():
    wsinorm.normalize_cohort("slide.svs", "out")
    before = get_file_stamps(".")
    results = wsinorm.normalize_cohort(["slide.svs", "ref.svs", "absent.svs"], "out", dry_run=True)
    assert [result.action for result in results] == ["skip", "write", "refuse"]
    assert get_file_stamps(".") == before


@pytest.mark.parametrize(
    ("call", "error_type", "parameter"),
    [
        (lambda: wsinorm.normalize_slide("absent.svs", "a.zarr"), wsinorm.InputNotFoundError, None),
        (lambda: wsinorm.normalize_slide("slide.svs", "a.svs", quality=0), wsinorm.UsageError, "quality"),
        (lambda: wsinorm.normalize_slide("slide.svs", "slides/a.svs"), wsinorm.OverwriteError, "overwrite"),
        (lambda: wsinorm.fit(draw_phantom(320, "hdab").image), wsinorm.StainMismatchError, "stains"),
    ],
)
def test_errors_are_specific_and_carry_their_parameter_through_pickling(call, error_type, parameter):
    with pytest.raises(error_type) as caught:
        call()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.parameter, str(copy)) == (type(caught.value), parameter, str(caught.value))
    assert "--" not in str(copy)


def test_library_logs_and_prints_only_with_progress(caplog, capfd):
    with caplog.at_level(logging.INFO, "wsinorm"):
        wsinorm.normalize_cohort(["slide.svs", "absent.svs"], "out")
    assert "1 done, 1 failed" in caplog.text
    assert capfd.readouterr() == ("", "")
    wsinorm.normalize_cohort(["slide.svs"], "out", progress=True)
    assert "1 done, 0 failed" in capfd.readouterr().err


@pytest.mark.slow
def test_library_calls_print_nothing_for_a_truncated_slide():
    os.truncate("slides/a.svs", 100)
    write_slide("slides/b.tiff", create_tissue_image())
    os.truncate("slides/b.tiff", 8)
    code = """
import wsinorm
assert {result.status for result in wsinorm.inspect_cohort("slides", "qc").results} == {"refused"}
assert {outcome.status for outcome in wsinorm.normalize_cohort("slides", "out")} == {"failed"}
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

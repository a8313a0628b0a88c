"""The docs' examples run, and their links resolve."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.slides import create_tissue_image, run_cli, write_slide
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def directory(tmp_path):
    for name in ("slides", "patches"):
        (tmp_path / name).mkdir()
    for seed, name in enumerate(("slide.svs", "ref.svs", "slides/a.svs")):
        write_slide(tmp_path / name, create_tissue_image(768, 768, seed))
    Image.fromarray(create_tissue_image(768, 768)[:256, :256]).save(tmp_path / "patches" / "0.png")
    return tmp_path


def run_commands(directory, page):
    lines = [shlex.split(line, comments=True) for block in extract_examples(page, "sh") for line in block.splitlines()]
    commands = [line[1:] for line in lines if line[:1] == ["wsinorm"]]
    assert commands
    for command in commands:
        result = run_cli(*command, cwd=directory)
        assert result.returncode == 0, (command, result.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("commands", "methods", "profile", "inspect"))]
)
def test_commands_run(directory, page):
    run_commands(directory, page)


@pytest.mark.slow
def test_tutorial_runs(directory):
    write_slide(directory / "slides/b.svs", create_tissue_image(768, 768, 5, strength=1.3))
    run_commands(directory, "docs/tutorial.md")


@pytest.mark.slow
def test_tutorial_data_loader_runs(directory):
    pytest.importorskip("torch")
    write_slide(directory / "slides/b.svs", create_tissue_image(768, 768, 5, strength=1.3))
    assert run_cli("inspect", "slides", "-o", "qc", cwd=directory).returncode == 0
    [script] = extract_examples("docs/tutorial.md", "python")
    assert "[8, 3, 224, 224]" in subprocess.check_output([sys.executable, "-c", script], cwd=directory, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_examples_run(directory, page):
    [script] = extract_examples(page, "python")
    result = subprocess.run([sys.executable, "-c", script], cwd=directory, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.adapter
@pytest.mark.parametrize("library", ["tiatoolbox", "monai"])
def test_adapters_examples_run(directory, library):
    pytest.importorskip(library)
    [script] = [block for block in extract_examples("docs/readers.md", "python") if f"wsinorm.{library}" in block]
    subprocess.run([sys.executable, "-c", f"{script}assert 256 in patch.shape"], cwd=directory, check=True)


@pytest.mark.slow
def test_pytorch_page_runs(directory):
    pytest.importorskip("torchvision")
    subprocess.run(
        [sys.executable, "-c", "".join(extract_examples("docs/pytorch.md", "python"))], cwd=directory, check=True
    )


@pytest.mark.slow
def test_recipe_for_features_runs_and_resumes(directory):
    h5py, _ = pytest.importorskip("h5py"), pytest.importorskip("timm")
    command = [sys.executable, ROOT / "pipelines/features.py", "slides", "features", "--encoder", "resnet18.a1_in1k"]
    subprocess.run(command, cwd=directory, check=True)
    with h5py.File(output := directory / "features/a.h5") as file:
        assert file["features"].shape == (len(file["coords"]), 512) != (0, 512)
        assert file["features"][()].std(0).mean() > 0
    before = output.stat().st_mtime_ns
    subprocess.run(command, cwd=directory, check=True)
    assert output.stat().st_mtime_ns == before

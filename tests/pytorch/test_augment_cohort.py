import shutil
from pathlib import Path

import pytest
from helpers.slides import create_tissue_image, write_slide

import wsinorm
from wsinorm import Profile, WsinormError
from wsinorm.cli import main
from wsinorm.methods.phantom import draw_phantom

torch = pytest.importorskip("torch")
from wsinorm.torch import Augment  # noqa: E402
from wsinorm.torch.cohort import load_cohort_profiles  # noqa: E402

HE_IMAGE = create_tissue_image(200, 160, seed=9).copy()
HDAB_IMAGES = [draw_phantom((200, 160), "hdab", seed=seed, strength=0.7 + 0.4 * seed).image for seed in range(2)]


@pytest.fixture
def slide_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slides/site").mkdir(parents=True)
    for seed, name in enumerate(["top", "site/a", "site-a"]):
        write_slide(tmp_path / f"slides/{name}.tiff", create_tissue_image(512, 512, seed, strength=0.6 + 0.3 * seed))
    return tmp_path / "slides"


def inspect_slides():
    main(["inspect", "slides", "-o", "qc", "--keep-folders"])


def load_profiles(*names):
    return {Profile.load(f"qc/profiles/{name}.json") for name in names}


def collect_outputs(cohort, rgb, source=None):
    batch = torch.from_numpy(rgb.copy()).permute(2, 0, 1).expand(16, -1, -1, -1)
    module = Augment(generator=torch.Generator().manual_seed(0), cohort=cohort)
    return {image.numpy().tobytes() for image in module(batch, source=source).permute(0, 2, 3, 1)}


def test_inspection_includes_subdirectories_with_or_without_the_slides(slide_directory):
    inspect_slides()
    expected = load_profiles("top", "site/a", "site-a")
    assert len(expected) == 3
    assert set(load_cohort_profiles("qc")) == expected
    shutil.rmtree(slide_directory)
    assert set(load_cohort_profiles("qc")) == expected
    assert set(load_cohort_profiles("qc/profiles")) == expected


@pytest.mark.parametrize(("removed", "remaining"), [("site/a", "site-a"), ("site-a", "site/a")])
def test_inspection_excludes_slide_removed_before_second_run(slide_directory, removed, remaining):
    inspect_slides()
    (slide_directory / f"{removed}.tiff").unlink()
    inspect_slides()
    assert set(load_cohort_profiles("qc")) == load_profiles("top", remaining)


def test_inspection_excludes_slide_that_is_now_refused(slide_directory):
    inspect_slides()
    (slide_directory / "top.tiff").write_text("truncated")
    inspect_slides()
    assert set(load_cohort_profiles("qc")) == load_profiles("site/a", "site-a")


def test_inspection_follows_edited_rows(slide_directory, tmp_path):
    inspect_slides()
    manifest = tmp_path / "qc/slides.csv"
    lines = [line for line in manifest.read_text().splitlines() if "site/a.tiff" not in line]
    manifest.write_text("\n".join(lines).replace(",top,", ",renamed,"))
    assert set(load_cohort_profiles("qc")) == load_profiles("top", "site-a")
    (slide_directory / "top.tiff").unlink()
    with pytest.raises(WsinormError, match="'renamed' has no profile"):
        load_cohort_profiles("qc")


def test_profile_directory_includes_subdirectories(tmp_path):
    profiles = [wsinorm.fit(create_tissue_image(200, 160, seed)) for seed in range(2)]
    (tmp_path / "site").mkdir()
    profiles[0].save(tmp_path / "a.json")
    profiles[1].save(tmp_path / "site/b.json")
    assert load_cohort_profiles(tmp_path) == profiles


def test_mixed_cohort_maps_images_to_matching_stains():
    he_profiles = [wsinorm.fit(create_tissue_image(200, 160, seed, strength=0.6 + 0.5 * seed)) for seed in range(2)]
    hdab_profile = wsinorm.fit(HDAB_IMAGES[0], stains="hdab")
    cohort = [hdab_profile, *he_profiles]
    expected = {wsinorm.normalize(HE_IMAGE, profile).tobytes() for profile in he_profiles}
    assert collect_outputs(cohort, HE_IMAGE) == expected
    assert collect_outputs(cohort, HE_IMAGE, wsinorm.fit(HE_IMAGE)) == expected

    source = wsinorm.fit(HDAB_IMAGES[1], stains="hdab")
    expected = {wsinorm.normalize(HDAB_IMAGES[1], hdab_profile, source).tobytes()}
    assert collect_outputs(cohort, HDAB_IMAGES[1], source) == expected
    with pytest.raises(WsinormError, match="no profile in the cohort matches"):
        collect_outputs(he_profiles, HDAB_IMAGES[1], source)


def test_mixed_cohort_without_he_requires_source():
    cohort = [wsinorm.fit(HDAB_IMAGES[0], stains=stains) for stains in ("hdab", "hed")]
    with pytest.raises(WsinormError, match="Pass source=profile"):
        collect_outputs(cohort, HDAB_IMAGES[1])


def test_inspection_written_by_version_0_2_0():
    directory = Path(__file__).parents[1] / "data/0.2.0/inspection"
    expected = {Profile.load(path) for path in (directory / "profiles").rglob("*.json")}
    assert len(expected) > 1
    assert set(load_cohort_profiles(directory)) == expected

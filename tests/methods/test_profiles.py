"""Profile serialization and validation, and built-in and pooled references."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers.colors import compute_delta_e, compute_median_lab
from helpers.slides import create_tissue_image, run_cli
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import wsinorm
from wsinorm import Profile, WsinormError
from wsinorm.errors import ProfileError, ProfileMismatchError
from wsinorm.methods import METHODS
from wsinorm.methods.phantom import draw_phantom

IMAGE = create_tissue_image(384, 384)
PROFILE = wsinorm.fit(IMAGE)


@pytest.mark.parametrize("method", METHODS)
def test_profile_round_trips_through_file_and_pickle(tmp_path, method):
    profile = wsinorm.fit(IMAGE, method)
    profile.save(tmp_path / "p.json")
    assert Profile.load(tmp_path / "p.json") == profile
    assert pickle.loads(pickle.dumps(profile)) == profile


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_profile_with_windows_encoding_loads_unchanged(tmp_path, encoding):
    (tmp_path / "p.json").write_text(PROFILE.to_json(), encoding, newline="\r\n")
    assert Profile.load(tmp_path / "p.json") == PROFILE


def test_profile_with_reordered_keys_and_float_integers_is_equal():
    document = json.loads(json.dumps(PROFILE.to_dict(), sort_keys=True), parse_int=float)
    assert Profile.from_dict(document) == PROFILE


def test_profile_arrays_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        PROFILE.stains[0] = 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "version 4"),
        ({"format": "other"}, "not a profile"),
        ({"method": "magic"}, "no method 'magic'"),
        ({"white": [0, 0, 0]}, r">= 64.0 - at `\$.white"),
        ({"white": [240, 240]}, r"length 3, got 2 - at `\$.white"),
        ({"stains": [[float("nan"), 0.7, 0.3], [0.1, 0.9, 0.1]]}, r"at `\$.stains"),
        ({"stains": [[0.6, 0.8, 0], [0.6, 0.8, 0]]}, "cannot be told apart"),
        ({"stains": [[0.3, 0.4, 0], [0, 1, 0]]}, "length 1"),
        ({"parameters": {}}, "field `levels`"),
    ],
)
def test_invalid_profile_error_names_file_and_cause(tmp_path, change, message):
    (tmp_path / "p.json").write_text(json.dumps(PROFILE.to_dict() | change))
    with pytest.raises(WsinormError, match=rf"p\.json: .*{message}"):
        wsinorm.normalize(IMAGE, tmp_path / "p.json")


@pytest.mark.parametrize("field", PROFILE.to_dict())
def test_missing_field_error_names_field(field):
    document = PROFILE.to_dict()
    del document[field]
    with pytest.raises(ProfileError, match=f'["`]{field}["`]'):
        Profile.from_dict(document)


def replace_random_element(document, rng, value):
    """Replace one element of `document`, at a random depth, with `value`."""
    container = document
    while True:
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
        child = container[key]
        can_descend = isinstance(child, dict | list) and len(child) > 0
        if not can_descend or rng.random() >= 0.9:
            container[key] = value
            return
        container = child


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.randoms(), st.sampled_from([None, "x", [], {}, True, -1, 0, 1, 0.5, 255, 1e300, 10**400, float("inf")]))
def test_single_edit_is_rejected_or_gives_usable_profile(rng, value):
    document = copy.deepcopy(PROFILE.to_dict())
    replace_random_element(document, rng, value)
    try:
        edited = Profile.from_dict(document)
    except WsinormError as error:
        assert "\n" not in str(error)
        return
    if edited.settings.compatible:  # The profile is valid, but no longer matches the reference.
        with pytest.raises(ProfileMismatchError, match="differ in compatible"):
            wsinorm.normalize(IMAGE[::8, ::8], PROFILE, edited)
    else:
        assert wsinorm.normalize(IMAGE[::8, ::8], PROFILE, edited).std() > 5


@pytest.mark.slow
def test_pooled_reference_is_robust_to_one_outlier(tmp_path):
    inliers = [create_tissue_image(384, 384, seed, strength=value) for seed, value in enumerate((0.78, 0.8, 0.82))]
    outlier_stains = ((0.72, 0.64, 0.25), (0.3, 0.8, 0.5))
    outlier = create_tissue_image(384, 384, 9, stains=outlier_stains, background=(220, 225, 240), strength=1.7)
    for index, image in enumerate([outlier, *inliers]):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    pooled_path = tmp_path / "ref.json"
    assert run_cli("fit", *sorted(tmp_path.glob("*.png")), "-o", pooled_path).returncode == 0

    expected = wsinorm.normalize(IMAGE, inliers)
    assert compute_delta_e(wsinorm.normalize(IMAGE, outlier), expected).mean() > 12
    assert compute_delta_e(wsinorm.normalize(IMAGE, pooled_path), expected).mean() < 1
    assert wsinorm.fit([*inliers[::-1], outlier]) == Profile.load(pooled_path)


@pytest.mark.parametrize("reference", [np.full((300, 300, 3), 240, np.uint8), IMAGE[170:220, 170:220]])
def test_reference_with_too_little_tissue_is_rejected(reference):
    with pytest.raises(ProfileError, match="too little tissue"):
        wsinorm.normalize(IMAGE, reference)


def test_builtin_references_are_ordered_from_light_to_dark():
    means = {name: wsinorm.normalize(IMAGE, name).mean() for name in ("light", "default", "dark")}
    assert means["light"] - 5 > means["default"] > means["dark"] + 5


@pytest.mark.parametrize("name", ["light", "default", "dark"])
@pytest.mark.parametrize("method", ["rfcc", "macenko", "reinhard"])
def test_builtin_reference_gives_nuclei_the_purple_of_real_slides(name, method):
    phantom = draw_phantom(384, overlap=1)
    _, a, b = compute_median_lab(wsinorm.normalize(phantom.image, name, method=method)[phantom.nuclei])
    # The nuclei of real slides have CIELAB hues of about 315 to 335 degrees. Cobalt blue has about 300.
    assert 310 < np.degrees(np.arctan2(b, a)) % 360 < 340


def test_version_2_profile_migrates_and_gives_similar_colors():
    directory = Path(__file__).parents[1] / "data/0.2.0"
    migrated = Profile.load(directory / "profiles/rfcc-he.json")
    assert Profile.from_dict(migrated.to_dict()) == migrated
    colors = migrated.palette.astype(np.uint8)
    result = wsinorm.normalize(colors, source=migrated)
    expected = wsinorm.normalize(colors, source=wsinorm.fit(directory / "inputs/slides/c.tiff"))
    assert compute_delta_e(result, expected).mean() < 2.3


def test_version_2_profile_of_eosin_alone_invents_no_nuclei():
    palette = np.random.default_rng(0).normal((218, 150, 184), 4, (128, 3)).astype(np.uint8)
    document = json.loads((Path(__file__).parents[1] / "data/0.2.0/profiles/rfcc-he.json").read_text())
    document["parameters"] = {"levels": [0, 0.5], "anchors": [[219, 152, 185], [215, 146, 181]]}
    migrated = Profile.from_dict(document | {"flags": ["one-stain"], "palette": palette.tolist()})
    result = wsinorm.normalize(palette, source=migrated)
    assert (result[:, 0] > result[:, 2]).all()  # Pink, and not purple.


def test_version_1_profile_migrates_and_gives_similar_colors():
    path = Path(__file__).parents[1] / "data/0.1.0/profile-1.json"  # The fit of IMAGE.
    stored = json.loads(path.read_text())
    migrated = Profile.load(path)
    changed_fields = {name for name in stored if migrated.to_dict()[name] != stored[name]}
    assert changed_fields <= {"version", "white", "parameters"}
    assert Profile.from_dict(migrated.to_dict()) == migrated

    other = create_tissue_image(384, 384, 3, stains="he", strength=1.2, overlap=1)
    is_tissue = IMAGE.min(2) < 200
    error_as_source = compute_delta_e(wsinorm.normalize(IMAGE, other, path), wsinorm.normalize(IMAGE, other))
    error_as_reference = compute_delta_e(wsinorm.normalize(other, path), wsinorm.normalize(other, IMAGE))
    assert error_as_source[is_tissue].mean() < 5
    assert error_as_reference[is_tissue].mean() < 5

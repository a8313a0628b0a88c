"""A small archive of slides with mixed stains.

The stain check is mocked for all but the H&E slides, so that tests of the engine do not depend on how a phantom is
classified.
"""

import csv
from functools import cache
from pathlib import Path

import pytest

from helpers.slides import create_tissue_image, write_slide
from wsinorm.engine import fit
from wsinorm.errors import Parameter, StainMismatchError
from wsinorm.methods.phantom import draw_phantom

HEIGHT = 480
#: The width and `StainMismatchError.stains` of the slides that only their width distinguishes from H&E.
MOCKED_SLIDES = {"special": (616, "other"), "pas": (632, "pas"), "dark": (648, None)}
#: What stains="auto" gives each slide of the `archive` fixture.
STAIN_SETS = {"he": "he", "ihc": "hdab", "pas": "other", "special": "other"}


@cache
def create_image(name, seed=0):
    """Return the pixels of a key of STAIN_SETS or MOCKED_SLIDES."""
    if name == "ihc":
        strength = (0.4 + 0.15 * seed, 2.0 - 0.3 * seed)
        return draw_phantom((600, HEIGHT), "hdab", strength=strength, background=(238, 234, 228), seed=seed).image
    width, _ = MOCKED_SLIDES.get(name, (600, None))
    return create_tissue_image(width, HEIGHT, seed, strength=0.8 + 0.3 * seed)


@pytest.fixture
def fitted_settings(monkeypatch):
    """Mock the stain check, and return the list to which the settings of each fit are appended."""
    calls = []
    fit_profile = fit.fit_profile

    def fit_with_mocked_check(statistics, masks, settings):
        calls.append(settings)
        stains_by_width = dict(MOCKED_SLIDES.values())
        _, red, green, blue = statistics.tissue.sums.sum(axis=0)
        lacks_eosin = green > min(red, blue)
        if settings.stains is None and (lacks_eosin or masks.size.width in stains_by_width):
            stains = "hdab" if lacks_eosin else stains_by_width[masks.size.width]
            message = t"this is not H&E. Pass {Parameter('stains', stains or 'he')}."
            raise StainMismatchError(message, "this is not H&E", stains)
        profile = fit_profile(statistics, masks, settings)
        return profile.updated(flags=["not-he"]) if lacks_eosin and settings.stains == "he" else profile

    monkeypatch.setattr(fit, "fit_profile", fit_with_mocked_check)
    return calls


@pytest.fixture
def archive(tmp_path, monkeypatch, fitted_settings):
    """Change to a directory with the slides of STAIN_SETS in slides/, and with he-ref.tiff and ihc-ref.tiff."""
    monkeypatch.chdir(tmp_path)
    Path("slides").mkdir()
    for name in STAIN_SETS:
        write_slide(f"slides/{name}.tiff", create_image(name))
    for name in ("he", "ihc"):
        write_slide(f"{name}-ref.tiff", create_image(name, 1))


def read_column(path, column):
    """Return a column of summary.csv or slides.csv, by the stem of each row's name."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        return {row["name"].partition(".")[0]: row[column] for row in csv.DictReader(file)}

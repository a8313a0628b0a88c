"""Training of the regressions that migrate older profiles. They depend on the default method's current weights."""

import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
from atlas import FIELD_COUNTS, list_field_paths
from dataset import join_tiles, read_image
from laboratories import Staining, draw_batch_change, draw_laboratory_change
from PIL import Image

import wsinorm
from wsinorm.color.lab import rgb_to_lab
from wsinorm.methods.phantom import draw_phantom
from wsinorm.methods.profile_format import StoredProfile
from wsinorm.methods.rfcc import migration
from wsinorm.methods.rfcc.polar import rgb_to_polar
from wsinorm.methods.rfcc.weights import load_model_weights

#: The commit of this repository that wrote each version of the profile.
COMMIT_BY_VERSION = {1: "40b8c1b", 2: "6dcee55"}
RIDGE_PENALTY = 0.03
PHANTOM_COUNT = 40
#: Runs under an earlier release, and prints the profile of each path.
OLD_FIT_SCRIPT = """
import json, sys, warnings, wsinorm
warnings.simplefilter("ignore")
print(json.dumps([wsinorm.fit(path, stains="he").to_dict() for path in sys.argv[1:]]))
"""


def create_images(cache_directory, slides):
    """Yield mosaics of the atlas `slides` in the colors of random laboratories, and phantoms.

    The built-in references of earlier releases, which stored classifiers embed, were phantoms.
    """
    for slide in slides:
        rng = np.random.default_rng(zlib.crc32(slide.name.encode()))
        white = np.quantile(read_image(cache_directory / slide.name / "thumbnail.jpg")[::8, ::8], 0.9, (0, 1))
        changes = [np.asarray, draw_batch_change(white, rng).apply, draw_laboratory_change(Staining(white), rng).apply]
        for downsample, change in zip(rng.permutation(list(FIELD_COUNTS)), changes, strict=True):
            paths = list_field_paths(cache_directory, slide, downsample)[:4]
            yield change(join_tiles(np.array([read_image(path)[:384, :384] for path in paths])))
    for seed in range(PHANTOM_COUNT):
        strength = np.exp(np.random.default_rng(seed).normal(-0.15, 0.2, 2))
        yield draw_phantom(320, strength=strength, seed=1000 + seed, margin=0.04).image


def fit_with_old_release(version, paths, directory):
    """Return the profile documents that the release of the profile `version` fits to the images at `paths`."""
    command = ["git", "archive", f"--output={directory / 'release.tar'}", COMMIT_BY_VERSION[version], "wsinorm"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    release_directory = directory / str(version)
    shutil.unpack_archive(directory / "release.tar", release_directory)
    return json.loads(subprocess.check_output([sys.executable, "-c", OLD_FIT_SCRIPT, *paths], cwd=release_directory))


def fit_regression(version, pairs):
    """Return the ridge regression's weights (16, 6) for `pairs` of an old document and the current Profile."""
    input_rows = []
    target_rows = []
    for document, profile in pairs:
        stored = msgspec.convert({"dab_gain": 1.0} | document, StoredProfile)
        white, anchors = migration.read_old_colors(stored, version)
        input_rows.append(migration.compute_regression_inputs(white, anchors, np.array(stored.palette)))
        target_rows.append(rgb_to_polar(profile.parameters["anchors"], white, load_model_weights().constants).ravel())
    inputs = np.array(input_rows)
    # The regression predicts a correction to its first six inputs.
    corrections = np.array(target_rows) - inputs[:, :6]
    # Iterative reweighting keeps the images on which an old fit failed from deciding the result.
    weights = np.ones((len(inputs), 1))
    for _ in range(10):
        gram = inputs.T @ (weights * inputs) + RIDGE_PENALTY * np.eye(inputs.shape[1])
        coefficients = np.linalg.solve(gram, inputs.T @ (weights * corrections))
        weights = 0.15 / np.linalg.norm(inputs @ coefficients - corrections, axis=1, keepdims=True).clip(0.15)
    return coefficients


def compute_migration_error(document, profile):
    """Return the mean CIE76 between the tissue normalized with the migrated `document` and with `profile`."""
    tissue = profile.palette.astype(np.uint8)
    actual = rgb_to_lab(wsinorm.normalize(tissue, source=wsinorm.Profile.from_dict(document)))
    expected = rgb_to_lab(wsinorm.normalize(tissue, source=profile))
    return np.linalg.norm(actual - expected, axis=1).mean()


def train_migrations(cache_directory, slides):
    """Fit each version's regression on the atlas `slides`, replace the package's file, and print the errors."""
    pairs_by_version = {}
    with TemporaryDirectory() as name:
        paths = []
        for index, image in enumerate(create_images(cache_directory, slides)):
            paths.append(Path(name, f"{index}.tiff"))
            Image.fromarray(image).save(paths[-1])
        profiles = [wsinorm.fit(path, stains="he") for path in paths]
        for version in COMMIT_BY_VERSION:
            pairs = zip(fit_with_old_release(version, paths, Path(name)), profiles, strict=True)
            pairs_by_version[version] = [(old, new) for old, new in pairs if "blank" not in (*old["flags"], *new.flags)]

    sections = []
    for version, pairs in pairs_by_version.items():
        rows = [json.dumps(row) for row in fit_regression(version, pairs).round(3).tolist()]
        sections.append(f'"{version}": [\n' + ",\n".join(rows) + "\n]")
    migration.REGRESSION_WEIGHTS_PATH.write_text("{" + ",\n".join(sections) + "}\n")
    migration.load_regression_weights.cache_clear()
    for version, pairs in pairs_by_version.items():
        errors = [compute_migration_error(*pair) for pair in pairs]
        print(
            f"version {version}: the median error is {np.median(errors):.1f} CIE76, and the mean {np.mean(errors):.1f}"
        )

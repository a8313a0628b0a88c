"""Measurement of each method on the UCSB images."""

import json

from tqdm import tqdm

from wsinorm.errors import prefix_errors
from wsinorm.evaluate.comparison import Study
from wsinorm.evaluate.images import measure_image, read_evaluation_image
from wsinorm.evaluate.summary import summarize_measurements
from wsinorm.io import storage
from wsinorm.io.dataset import find_samples

#: The contact sheet shows one image from each of about this many biopsy sets.
PREVIEW_SET_COUNT = 5


def find_biopsy_samples(directory):
    """Return the samples, grouped by biopsy set. That is a name's prefix, such as ytma10_010704 for its _benign1."""
    samples = find_samples([directory / "images"], directory / "masks")
    return [sample._replace(group="_".join(sample.name.split("_")[:2])) for sample in samples]


def run_cached_study(samples, runners, cache_directory):
    """Measure each of `runners` on each sample, reusing the measurements in `cache_directory`.

    Every method is run on the contact sheet's images, and its cache is used only if those measurements match.
    """
    cache_directory.mkdir(parents=True, exist_ok=True)
    last_of_each_set = list({sample.group: sample for sample in samples}.values())
    preview_samples = last_of_each_set[:: max(len(last_of_each_set) // PREVIEW_SET_COUNT, 1)]
    measurements = {method: {} for method in runners}
    contact_sheet = {}
    for sample in preview_samples:
        contact_sheet[sample.name] = _measure_sample(sample, runners, measurements)

    for method, rows in measurements.items():
        path = cache_directory / f"{method}.json"
        cached_rows = json.loads(path.read_text()) if path.exists() else {}
        # Compare as text, because NaN is not equal to itself.
        if all(json.dumps(cached_rows.get(name)) == json.dumps(row) for name, row in rows.items()):
            rows.update(cached_rows)

    for sample in tqdm(samples, unit="image", disable=None):
        pending = {method: run for method, run in runners.items() if sample.name not in measurements[method]}
        if pending:
            _measure_sample(sample, pending, measurements)
            for method in pending:
                storage.write_bytes(cache_directory / f"{method}.json", json.dumps(measurements[method]).encode())

    ordered = {method: [rows[sample.name] for sample in samples] for method, rows in measurements.items()}
    return Study(summarize_measurements(samples, ordered), contact_sheet, [])


def _measure_sample(sample, runners, measurements):
    """Add each method's row for `sample` to `measurements`, and return a crop of each method's result."""
    crops = {}
    with prefix_errors(sample.path):
        image = read_evaluation_image(sample)
        for method, run in runners.items():
            output = run(image)
            measurements[method][sample.name] = measure_image(image, output.rgb, output.stains)
            crops[method] = output.rgb[image.crop.slices].copy()
    return crops

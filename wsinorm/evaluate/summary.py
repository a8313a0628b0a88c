"""Aggregating per-image measurements by group and overall, and testing methods against each other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.density import Float64Array
from wsinorm.evaluate import measures
from wsinorm.evaluate.images import CHANNEL_NAMES, IndexArray, Measurements
from wsinorm.io.dataset import Sample


class Scores(NamedTuple):
    """One method's values by measure name. An undefined value is NaN."""

    #: Each array has shape (images,).
    per_image: dict[str, Float64Array]
    #: Each array has shape (groups,).
    per_group: dict[str, Float64Array]
    overall: dict[str, float]

    def get_series(self, measure: str) -> Float64Array | None:
        """Return the per-image or per-group values of `measure`, or None if this method lacks it."""
        return self.per_image.get(measure, self.per_group.get(measure))


class PairedTestResult(NamedTuple):
    """The one-sided p-values for `method` being better than `other`. The fields are the columns of tests.csv."""

    method: str
    other: str
    measure: str
    pairs: int
    wilcoxon: float
    paired_t: float


@dataclass(frozen=True)
class Comparison:
    """The scores of several methods on the same images."""

    samples: Sequence[Sample]
    groups: list[str]
    classes: list[str]
    #: By method name.
    scores: dict[str, Scores]

    @property
    def directions(self) -> dict[str, int]:
        """The measures that rank methods, each with 1 if higher is better and -1 if lower is better."""
        sigma_measures = {name for scores in self.scores.values() for name in scores.per_group if "sigma" in name}
        directions = {f"{class_name} spread": -1 for class_name in self.classes}
        directions |= dict.fromkeys(("ssim", "nmi", "bicc", "wscc"), 1)
        directions |= dict.fromkeys(sorted(sigma_measures), -1)
        return directions

    def tests(self, method: str) -> list[PairedTestResult]:
        """Test `method` against each other method, on each measure that both have."""
        results = []
        for other, other_scores in self.scores.items():
            if other == method:
                continue
            for measure, direction in self.directions.items():
                values = self.scores[method].get_series(measure)
                baseline = other_scores.get_series(measure)
                if values is None or baseline is None:
                    continue
                pair_count, wilcoxon, paired_t = measures.one_sided_tests(direction * values, direction * baseline)
                results.append(PairedTestResult(method, other, measure, pair_count, wilcoxon, paired_t))
        return results


def summarize_measurements(samples: Sequence[Sample], measurements: Mapping[str, Sequence[Measurements]]) -> Comparison:
    """Aggregate `measurements`, which has one row per sample for each method."""
    indices_by_group = defaultdict(list)
    for index, sample in enumerate(samples):
        indices_by_group[sample.group].append(index)
    groups = [np.array(indices) for indices in indices_by_group.values()]

    # Every class has a column "<class> hue".
    columns = dict.fromkeys(column for rows in measurements.values() for row in rows for column in row)
    class_names = [column.removesuffix(" hue") for column in columns if column.endswith(" hue")]

    # If any image has a mask, the whole tissue of an unmasked image is not a comparable region of interest.
    has_masks = any(sample.mask for sample in samples)
    lacks_roi = np.array([has_masks and sample.mask is None for sample in samples])
    scores = {method: _compute_scores(rows, groups, class_names, lacks_roi) for method, rows in measurements.items()}
    return Comparison(samples, list(indices_by_group), class_names, scores)


def compute_finite_mean(values: Float64Array) -> float:
    """Return the mean of the finite elements of `values` (n,), or NaN if there is none."""
    finite_values = values[np.isfinite(values)]
    return float(finite_values.mean()) if len(finite_values) else np.nan


def _compute_scores(
    rows: Sequence[Measurements], groups: Sequence[IndexArray], class_names: Sequence[str], lacks_roi: NDArray[np.bool_]
) -> Scores:
    columns = dict.fromkeys(column for row in rows for column in row)
    per_image = {column: np.array([row.get(column, np.nan) for row in rows]) for column in columns}
    medians = per_image["median"]
    maxima = per_image["maximum"]
    medians[lacks_roi] = np.nan
    maxima[lacks_roi] = np.nan

    per_image["nmi"] = measures.nmi(medians, maxima)
    per_image["bicc"] = np.full(len(rows), np.nan)
    wscc_values = []
    for group in groups:
        indices = group[np.isfinite(per_image["nmi"][group])]
        per_image["bicc"][indices] = measures.bicc(medians[indices], maxima[indices])
        wscc_values.append(measures.wscc(medians[indices], maxima[indices]))
    per_group = {"wscc": np.array(wscc_values)} | _compute_stain_sigmas(per_image, groups)

    overall = {measure: compute_finite_mean(per_image[measure]) for measure in ("ssim", "nmi", "bicc")}
    overall |= {measure: compute_finite_mean(values) for measure, values in per_group.items()}
    for class_name in class_names:
        distances = _compute_color_distances(per_image, class_name)
        per_image[f"{class_name} spread"] = distances
        overall[f"{class_name} spread"] = compute_finite_mean(distances)
        overall |= _summarize_hsi(per_image, class_name)
    return Scores(per_image, per_group, overall)


def _compute_stain_sigmas(
    per_image: Mapping[str, Float64Array], groups: Sequence[IndexArray]
) -> dict[str, Float64Array]:
    """Return the standard deviation (groups,) of each estimated stain vector, averaged over the channels."""
    stain_names = [column.removesuffix(" red") for column in per_image if column.endswith(" red")]
    sigmas = {}
    for stain_name in stain_names:
        vectors = np.stack([per_image[f"{stain_name} {channel}"] for channel in CHANNEL_NAMES], axis=1)
        is_estimated = np.isfinite(vectors[:, 0])
        group_sigmas = [measures.stain_deviation(vectors[group[is_estimated[group]]]).mean() for group in groups]
        sigmas[f"{stain_name} sigma"] = np.array(group_sigmas)
    return sigmas


def _compute_color_distances(per_image: Mapping[str, Float64Array], class_name: str) -> Float64Array:
    """Return each image's CIE76 distance (images,) from the class's mean color, or NaN if it lacks the class."""
    lab = np.stack([per_image[f"{class_name} {axis}"] for axis in ("L", "a", "b")], axis=1)
    has_class = np.isfinite(lab[:, 0])
    distances = np.full(len(lab), np.nan)
    distances[has_class] = measures.distances_from_mean(lab[has_class])
    return distances


def _summarize_hsi(per_image: Mapping[str, Float64Array], class_name: str) -> dict[str, float]:
    """Return the mean, the between-image deviation and the mean within-image deviation of each HSI channel."""
    summary = {}
    for channel in ("hue", "saturation", "intensity"):
        column = f"{class_name} {channel}"
        image_means = per_image[column][np.isfinite(per_image[column])]
        if channel == "hue":
            mean, _ = measures.circular_mean_and_deviation(image_means)
            # Rotate the mean to 180 degrees, away from the discontinuity at 0.
            image_means = (image_means - mean + 180) % 360
        else:
            mean = compute_finite_mean(image_means)
        summary[column] = mean
        summary[f"{column} between"] = float(measures.deviation(image_means))
        summary[f"{column} within"] = compute_finite_mean(per_image[f"{column} within"])
    return summary

"""Evaluate scanner-to-scanner models by leave-one-out cross-validation: scanner_study.py CASES -o DIRECTORY

CASES has a directory for each section, with hamamatsu.jpg and aperio.jpg of the same field. Models that are already in
DIRECTORY are reused. The distances are mean CIE76 differences between two images' CIELAB quantiles:

both       between the two scans, after each has been normalized
to aperio  between the normalized Hamamatsu scan and the unchanged Aperio scan
ssim       between the normalized Hamamatsu scan and its input
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from agreement.images import read_image
from agreement.metrics import compute_lab_quantiles, compute_mean_distance

import wsinorm
from wsinorm.evaluate.measures import structural_similarity
from wsinorm.learned import Training, apply_model, distil, load_model, train
from wsinorm.learned.methods import METHODS

SOURCE_NAME = "hamamatsu.jpg"
TARGET_NAME = "aperio.jpg"


def compute_quantile_distance(first, second):
    """Return the mean CIE76 distance between the CIELAB quantiles of two images."""
    return compute_mean_distance(compute_lab_quantiles(first), compute_lab_quantiles(second))


def iter_normalizers(training_cases, test_case, args):
    """Yield (name, function, distillation error). The error is NaN except for a distilled model."""
    sources = [case / SOURCE_NAME for case in training_cases]
    targets = [case / TARGET_NAME for case in training_cases]
    yield "none", np.asarray, np.nan
    yield "rfcc", partial(wsinorm.normalize, reference=wsinorm.fit(targets)), np.nan
    for method in METHODS:
        network_path = args.output / f"{method}-{test_case.name}-{args.seed}.model"
        lut_path = args.output / f"{method}-{test_case.name}-{args.seed}-distilled.model"
        if not network_path.exists():
            train(sources, targets, network_path, Training(method, args.steps, seed=args.seed), progress=True)
        distillation_error = distil(network_path, sources, lut_path, overwrite=True)["distance"]["mean"]
        yield method, partial(apply_model, load_model(network_path)), np.nan
        yield f"{method}, distilled", partial(apply_model, load_model(lut_path)), distillation_error


def score_normalizers(cases, args):
    """Return, for each normalizer, a row per case: (both, to aperio, SSIM, distillation error)."""
    scores = defaultdict(list)
    for test_case in cases:
        source = read_image(test_case / SOURCE_NAME)
        target = read_image(test_case / TARGET_NAME)
        training_cases = [case for case in cases if case != test_case]
        for name, normalize, distillation_error in iter_normalizers(training_cases, test_case, args):
            result = normalize(source)
            pair_distance = compute_quantile_distance(result, normalize(target))
            target_distance = compute_quantile_distance(result, target)
            ssim = structural_similarity(source, result)
            scores[name].append((pair_distance, target_distance, ssim, distillation_error))
    return scores


def print_scores(cases, scores):
    headings = [*(case.name for case in cases), "both", "to aperio", "least ssim", "to network"]
    print(" " * 20, *(f"{heading:>10}" for heading in headings))
    for name, rows in scores.items():
        pair_distances, target_distances, ssim, errors = np.transpose(rows)
        values = [*pair_distances, pair_distances.mean(), target_distances.mean(), ssim.min(), errors.mean()]
        cells = [f"{'-':>10}" if np.isnan(value) else f"{value:10.2f}" for value in values]
        print(f"{name:20}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    cases = sorted(path.parent for path in args.cases.glob(f"*/{SOURCE_NAME}"))
    if len(cases) < 2:
        parser.error(
            f"{args.cases} needs at least 2 directories with {SOURCE_NAME} and {TARGET_NAME}, got {len(cases)}"
        )
    print_scores(cases, score_normalizers(cases, args))


if __name__ == "__main__":
    main()

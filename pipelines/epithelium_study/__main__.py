"""Measure whether normalization helps a classifier: the study of Sethi et al. 2016, on public images.

    python pipelines/epithelium_study DATA OUT

DATA contains glands/ and labs/, as docs/epithelium-study.md describes. OUT receives report.md, plots and example
maps. Each experiment's result is cached there, and is recomputed only if its input pixels have changed.
"""

import argparse
import sys
import time
from itertools import product
from pathlib import Path

import cohorts
import experiments
import numpy as np
import report

PARTS = ("middle", "redder", "bluer", "labs", "commands")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--methods", nargs="*", default=report.METHODS, help="compute only these methods")
    parser.add_argument(
        "--classifiers", nargs="+", choices=experiments.CLASSIFIER_NAMES, default=experiments.CLASSIFIER_NAMES
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--validate", action="store_true", help="exclude the test patients, and split the others")
    return parser.parse_args()


def create_designs(data_directory, validate):
    """Return the designs by name: one for each gland reference, and one for each fold of the hospitals."""
    lab_cases = cohorts.load_lab_cases(data_directory / "labs")
    gland_cases = cohorts.load_gland_cases(data_directory / "glands")
    training_cases, test_cases = cohorts.split_by_group(gland_cases, step=3)
    if validate:
        training_cases, test_cases = cohorts.split_by_group(training_cases, step=3)
    test_images = {"as-is": [case.rgb for case in test_cases], "shifted": cohorts.shift_colors(test_cases, lab_cases)}
    designs = {
        name: experiments.Design(training_cases, test_cases, test_images, reference)
        for name, reference in cohorts.select_references(training_cases).items()
    }
    for fold in (0, 1):
        training_cases, test_cases = cohorts.split_by_group(lab_cases, step=2, offset=fold)
        test_images = {"as-is": [case.rgb for case in test_cases]}
        reference = cohorts.select_references(training_cases)["middle"]
        designs[f"labs{fold}"] = experiments.Design(training_cases, test_cases, test_images, reference)
    return designs


def run_experiments(design_name, design, method, classifier_names, output_directory):
    """Evaluate each classifier on one design and one method, unless its cached result is up to date."""
    experiment = experiments.Experiment(design, method)
    feature_counts = experiments.FEATURE_COUNTS if design_name == "middle" else (experiments.PAPER_FEATURE_COUNT,)
    map_prefix = output_directory / "maps" / f"{design_name} {method}" if design_name in ("middle", "labs0") else None
    for classifier_name in classifier_names:
        path = report.get_result_path(output_directory, design_name, method, classifier_name)
        if path.exists() and np.load(path)["digest"] == experiment.digest:
            continue
        start_time = time.process_time()
        temporary_path = path.with_name("temporary.npz")
        np.savez_compressed(temporary_path, **experiment.evaluate(classifier_name, feature_counts, map_prefix))
        temporary_path.replace(path)
        print(f"{path.stem}: {time.process_time() - start_time:.0f} s", file=sys.stderr)


def main():
    args = parse_arguments()
    for name in (report.RESULT_DIRECTORY_NAME, "maps"):
        (args.out / name).mkdir(parents=True, exist_ok=True)
    designs = create_designs(args.data, args.validate)

    for method, design_name in product(args.methods, designs):
        part = design_name.rstrip("01")
        # Without normalization the reference has no effect, so the result of "middle" applies to the other two.
        is_redundant = method == "none" and part in ("redder", "bluer")
        if part in args.parts and not is_redundant:
            run_experiments(design_name, designs[design_name], method, args.classifiers, args.out)
    if "commands" in args.parts:
        histograms = experiments.evaluate_commands(designs["middle"].training_cases, designs["middle"].test_cases)
        np.save(report.get_command_result_path(args.out), histograms)
    report.write_report(args.out, designs)


if __name__ == "__main__":
    main()

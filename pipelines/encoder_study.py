"""Measure whether normalization helps a frozen encoder separate cancer from other tissue across hospitals.

    python pipelines/encoder_study.py DATA/hospitals study/

The data directory contains `wide/`, `wide-masks/` and `fields.csv` from OCELOT: see docs/data.md. The script prints
a table for each encoder, and caches the features in the output directory. It requires the `encoder` extra.
"""

import argparse
import csv
from pathlib import Path

from wsinorm.evaluate import compare

ENCODERS = ("resnet18.a1_in1k", "resnet50.a1_in1k")
METHODS = ("rfcc", "macenko", "reinhard", "vahadane", "none")


def write_group_table(source_path, output_path):
    """Convert fields.csv to the group table of `compare`, with one group per site."""
    with open(source_path) as source, open(output_path, "w", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(["image", "group", "slide"])
        for row in csv.DictReader(source):
            writer.writerow([row["field"], row["site"], row["slide"]])


def format_difference(accuracy, baseline):
    """Format the 95% interval of a paired difference, in percentage points."""
    low, high = accuracy.subtract(baseline).interval
    return f"{100 * low:+.1f} to {100 * high:+.1f}"


def format_accuracy(accuracy, baseline):
    """Format an accuracy and its 95% interval in percent, followed by its difference from `baseline`."""
    low, high = accuracy.interval
    text = f"{100 * accuracy.value:.1f} ({100 * low:.1f} to {100 * high:.1f})"
    if accuracy is baseline:
        return text
    return f"{text}; {format_difference(accuracy, baseline)}"


def print_results(encoder, study):
    """Print a Markdown table of the probe accuracies, the conclusion, and the differences of rfcc from each method."""
    accuracies_by_measure = study.probes.figures
    print(f"\n| {encoder} | {' | '.join(accuracies_by_measure)} |")
    print("|---" * (1 + len(accuracies_by_measure)) + "|")
    methods = next(iter(accuracies_by_measure.values()), ())
    for method in methods:
        cells = [
            format_accuracy(accuracies[method], accuracies["none"]) for accuracies in accuracies_by_measure.values()
        ]
        print(f"| {method} | {' | '.join(cells)} |")
    print("", study.verdicts[0], study.probes.test_descriptions, *study.left_out, sep="\n", flush=True)
    for measure, accuracies in accuracies_by_measure.items():
        differences = {
            method: format_difference(accuracies["rfcc"], accuracy)
            for method, accuracy in accuracies.items()
            if method != "rfcc"
        }
        print(f"{measure}, rfcc minus each method:", differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--encoders", nargs="+", default=ENCODERS)
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    group_table_path = args.out / "sites.csv"
    write_group_table(args.data / "fields.csv", group_table_path)
    for encoder in args.encoders:
        study = compare(
            args.data / "wide",
            METHODS,
            masks=args.data / "wide-masks",
            groups=group_table_path,
            encoder=encoder,
            cache=args.out / ".features",
        )
        print_results(encoder, study)


if __name__ == "__main__":
    main()

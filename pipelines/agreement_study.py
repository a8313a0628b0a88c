"""Measure how well normalizers make labs agree and preserve the tissue: agreement_study.py DATA NAME...

docs/data.md describes DATA, and docs/color.md defines the metrics. A NAME is one of wsinorm's methods, `none`,
`torchstain`, or `tiatoolbox:METHOD`; the last two need those packages.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from agreement.images import read_image
from agreement.metrics import AgreementStudy

import wsinorm

DEFAULT_REFERENCES = ("TCGA-E2-A1B5-01Z-00-DX1.jpg", "TCGA-A7-A13E-01Z-00-DX1.jpg")


def create_normalizer(name, reference):
    """Return a function that normalizes a uint8 image to the image `reference`."""
    if name == "none":
        return np.asarray
    if name == "torchstain":
        from torchstain import normalizers

        normalizer = normalizers.MacenkoNormalizer("numpy")
        normalizer.fit(reference)
        return lambda image: normalizer.normalize(image, stains=False)[0]
    if name.startswith("tiatoolbox:"):
        from tiatoolbox.tools.stainnorm import get_normalizer

        normalizer = get_normalizer(name.removeprefix("tiatoolbox:"))
        normalizer.fit(reference.copy())
        return lambda image: normalizer.transform(image.copy())
    return partial(wsinorm.normalize, reference=wsinorm.fit(reference, name))


def print_agreement_table(data_directory, names, reference_paths=None):
    """Print a Markdown table with a row per metric, averaged over the references, and a column per normalizer."""
    reference_paths = reference_paths or [data_directory / "labs/images" / name for name in DEFAULT_REFERENCES]
    references = [read_image(path) for path in reference_paths]
    columns = []
    for name in names:
        studies = [AgreementStudy(create_normalizer(name, reference), data_directory) for reference in references]
        runs = [study.compute_metrics() for study in studies]
        columns.append({metric: np.mean([run[metric] for run in runs]) for metric in runs[0]})

    print(f"| | {' | '.join(names)} |")
    print("|---" * (len(names) + 1) + "|")
    for metric in columns[0]:
        cells = [f"{column[metric]:.2f}" for column in columns]
        print(f"| {metric} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--reference", action="append", type=Path, help="default: two images in DATA/labs/images")
    args = parser.parse_args()
    print_agreement_table(args.data, args.names, args.reference)


if __name__ == "__main__":
    main()

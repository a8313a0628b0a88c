"""Reproduce Tables I to III and Figures 3 to 6 of Maji and Mahapatra 2020 with wsinorm's methods.

    python pipelines/paper_study UCSB OUT [--model NAME=PATH]...

UCSB contains images/ and masks/, as docs/paper.md describes. OUT receives tables.md, the figures, and the output of
`wsinorm evaluate`. Each method's measurements are cached there, and are recomputed if its results on a few sample
images have changed.
"""

import argparse
from pathlib import Path

import biopsies
import figures
import phantoms
import tables

from wsinorm.errors import WsinormError
from wsinorm.evaluate.comparison import IDENTITY_METHOD, MethodOutput, create_method_runner
from wsinorm.evaluate.output import write_study
from wsinorm.methods import METHODS


def create_model_runner(path):
    """Return a function that normalizes an EvaluationImage with the learned model at `path`."""
    from wsinorm.learned import apply_model, load_model

    model = load_model(path)
    return lambda image: MethodOutput(apply_model(model, image.rgb))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ucsb", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--reference", type=Path, help="default: the first image")
    parser.add_argument("--model", action="append", default=[], metavar="NAME=PATH", help="a learned normalizer")
    args = parser.parse_args()

    samples = biopsies.find_biopsy_samples(args.ucsb)
    reference = args.reference or Path(samples[0].path)
    runners = {method: create_method_runner(method, reference) for method in (*METHODS, IDENTITY_METHOD)}
    for model in args.model:
        name, _, path = model.partition("=")
        runners[name] = create_model_runner(path)
    study = biopsies.run_cached_study(samples, runners, args.out / "measured")
    write_study(study, str(args.out), reference.name, overwrite=True)

    separation_scores = phantoms.score_separation()
    tables_path = args.out / "tables.md"
    tables_path.write_text(tables.format_tables(study.comparison, separation_scores), encoding="utf-8")
    figures.plot_separation(separation_scores).savefig(args.out / "figure-3.png")
    figures.plot_stain_maps(phantoms.render_stain_maps()).savefig(args.out / "figure-4.png")
    figures.plot_constancy(study.comparison).savefig(args.out / "figure-5.png")
    figures.plot_contact_sheet(study.sheet).savefig(args.out / "figure-6.png")
    print(tables_path)


if __name__ == "__main__":
    try:
        main()
    except WsinormError as error:
        raise SystemExit(str(error)) from error

"""The command `wsinorm inspect`."""

import argparse
import logging
from collections import Counter
from typing import TYPE_CHECKING

from wsinorm.cli import fit_options, run_options
from wsinorm.cli.logging_options import is_quiet

if TYPE_CHECKING:
    from wsinorm.qc.inspect.inspection import Inspection

logger = logging.getLogger(__name__)

COLUMN_ROLES = ("label", "site", "patient")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="slides, images, or directories of them")
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="for the page, slides.csv and the profiles"
    )
    parser.add_argument(
        "--manifest", metavar="CSV", help="a table with a path column, and optionally name, site, label and patient"
    )
    for role in COLUMN_ROLES:
        parser.add_argument(f"--{role}-column", default=role, metavar="NAME", help=f"the column (default: {role})")
    parser.add_argument(
        "--reference", metavar="REF", help="keep this reference, and report each slide's distance from it"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the reference of a previous inspection with a new suggestion"
    )
    parser.add_argument("--keep-folders", action="store_true", help="include subdirectories in the slides' names")
    parser.add_argument("--icc", action="store_true", help="convert to sRGB first, through the slide's ICC profile")
    fit_options.add_arguments(parser, with_shared_fit=False, with_none=False)
    run_options.add_worker_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Inspect the cohort, and write the results. Return 1 if every slide would be refused."""
    from wsinorm.qc.inspect.api import inspect_cohort
    from wsinorm.qc.inspect.inspection import SLIDES_FILE

    run_options.check_has_inputs(args)
    inspection = inspect_cohort(
        args.inputs,
        args.output,
        reference=args.reference,
        method=args.method,
        stains=args.stains,
        survey=args.survey,
        compatible=args.compatible,
        icc=args.icc,
        overwrite=args.overwrite,
        manifest=args.manifest,
        label_column=args.label_column,
        site_column=args.site_column,
        patient_column=args.patient_column,
        keep_folders=args.keep_folders,
        workers=args.workers,
        processes=True,
        scheduler=args.scheduler,
        dashboard=args.dashboard,
        wait=args.wait,
        tls=(args.tls_ca_file, args.tls_cert, args.tls_key),
        progress=not is_quiet(args),
    )
    if inspection.previous_reference_path:
        logger.warning("The reference has changed. The previous one is now %s", inspection.previous_reference_path)
    if inspection.redacted_count:
        logger.warning(
            "A URL's query and password are never stored. Complete the URLs of %s rows in %s before you use it.",
            f"{inspection.redacted_count:,}",
            f"{inspection.output_directory}/{SLIDES_FILE}",
        )
    _print_results(inspection)
    return 1 if all(result.status == "refused" for result in inspection.results) else 0


def _print_results(inspection: Inspection) -> None:
    from wsinorm.engine.profile_cache import REFERENCE_FILE
    from wsinorm.io.writers.html_output import INDEX_PAGE_NAME

    label_association = inspection.associations.get("label")
    if label_association and label_association.is_significant:
        print(f"Color predicts the column {label_association.column!r}, so a model will learn color.")

    status_counts = Counter(result.status for result in inspection.results)
    summary = ", ".join(f"{count:,} {status}" for status, count in status_counts.items())
    print(f"{inspection.output_directory}/{INDEX_PAGE_NAME}: {summary}")
    if inspection.recognized_counts:
        print("Recognized", ", ".join(f"{count:,} as {name}" for name, count in inspection.recognized_counts.items()))
    if inspection.other_stain_count:
        print(
            f"{inspection.other_stain_count:,} of the refused slides have another stain. To normalize each slide as "
            "it is recognized, add --stains auto to the next command."
        )

    if inspection.kept_reference:
        name = inspection.reference_slide.name if inspection.reference_slide else f"in {REFERENCE_FILE}"
        print(f"The reference {name} is kept. Next, run:\n{inspection.command}")
    elif inspection.candidates:
        print(f"The suggested reference is {inspection.candidates[0].name}. Next, run:\n{inspection.command}")
    elif inspection.other_stain_count or any(result.profile for result in inspection.results):
        print(f"No slide can be the reference, so the built-in one applies. Next, run:\n{inspection.command}")

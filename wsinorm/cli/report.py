"""The command `wsinorm report`."""

import argparse
from collections import Counter

from wsinorm.cli.logging_options import is_quiet


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("outputs", nargs="+", metavar="OUT", help="outputs, or a cohort's directory")
    parser.add_argument("-o", "--output", required=True, metavar="REPORT.html", help="the page to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the page if it exists")


def run(args: argparse.Namespace) -> int:
    """Write the report, print the number of outputs with each status, and return the exit status."""
    from wsinorm.qc.report.api import write_report

    entries = write_report(args.outputs, args.output, overwrite=args.overwrite, progress=not is_quiet(args))
    status_counts = Counter(entry.status for entry in entries)
    summary = ", ".join(f"{count:,} {status}" for status, count in status_counts.items())
    print(f"{args.output}: {summary}")
    return 0

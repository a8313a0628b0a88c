"""The command `wsinorm verify`."""

import argparse
import logging

from wsinorm.cli.run_options import print_json
from wsinorm.errors import WsinormError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("outputs", nargs="+", metavar="OUT", help="outputs, or a cohort's directory")
    parser.add_argument("--workers", type=int, metavar="N", help="reader threads (default: one per core)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each output")


def run(args: argparse.Namespace) -> int:
    """Verify each output. Return 1 if any is incomplete or damaged."""
    from wsinorm.engine.summary import SummaryIndex
    from wsinorm.engine.verification import Verdict, verify_output
    from wsinorm.io.writers.formats import expand_output_paths

    exit_status = 0
    summary_index = SummaryIndex()
    for output_path in expand_output_paths(args.outputs):
        try:
            verdict = verify_output(output_path, args.workers, summary_index)
        except WsinormError as error:
            verdict = Verdict(output_path, error.message.removeprefix(f"{output_path}: "))
        if verdict.fault:
            exit_status = 1
            logger.error("%s: %s", output_path, verdict.fault)
        if args.json:
            print_json(verdict._asdict())
        elif not verdict.fault:
            print(f"{output_path}: complete and undamaged")
    return exit_status

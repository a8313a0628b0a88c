"""The input, output and cluster options of every command that writes slides, and the run that they describe."""

import argparse
import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING

from wsinorm.cli.logging_options import is_quiet
from wsinorm.errors import to_cli_text

if TYPE_CHECKING:
    from wsinorm.engine.options import Options
    from wsinorm.engine.planning import RowTransformFactory
    from wsinorm.engine.result import Outcome
    from wsinorm.engine.transforms.transform import Transform

logger = logging.getLogger(__name__)

OUTPUT_FORMATS = ("zarr", "svs", "tiff", "ome.tiff", "png", "jpg", "webp")
#: The options that name files from which a transform is built. No output may replace those files.
TRANSFORM_INPUT_OPTIONS = ("reference", "source", "control", "model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the inputs, the output, and the options for reading, writing, cohorts and workers."""
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="slides, images, or directories of them")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="x.zarr, x.svs, x.tiff, x.ome.tiff, x.png or a directory"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace outdated outputs, and OUT's reference")
    parser.add_argument("--dry-run", action="store_true", help="list what would be done, with bytes and time")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each slide")

    reading = parser.add_argument_group("reading")
    reading.add_argument("--mpp", type=float, help="resample to this many micrometers per pixel")
    reading.add_argument("--source-mpp", type=float, metavar="MPP", help="the inputs' pixel size")
    reading.add_argument("--scene", type=int, metavar="N", help="only this scan of a file that holds several, from 1")
    reading.add_argument("--icc", action="store_true", help="convert to sRGB first, through the slide's ICC profile")

    writing = parser.add_argument_group("writing")
    writing.add_argument("--format", choices=OUTPUT_FORMATS, help="the format of the outputs in a directory")
    writing.add_argument("--ngff", choices=["0.4", "0.5"], default="0.4", help="0.5 has shards, and so fewer files")
    writing.add_argument("--lossless", action="store_true", help="LZW tiles in an SVS or a TIFF, instead of JPEG")
    writing.add_argument("--quality", type=int, help="JPEG quality (default: selected per slide; 95 in a .jpg)")
    writing.add_argument("--chunk-size", type=int, metavar="PX", help="a multiple of 16 (default: about 1024)")
    writing.add_argument("--clear-glass", action="store_true", help="set the background to white, which takes no space")

    cohort = parser.add_argument_group("cohorts")
    cohort.add_argument("--manifest", metavar="CSV", help="a table with a path column, and optionally name")
    cohort.add_argument("--keep-folders", action="store_true", help="mirror the inputs' subdirectories in OUT")
    cohort.add_argument(
        "--part", type=_parse_shard, default=(1, 1), metavar="I/N", help="process shard I of N, counted from 1"
    )

    add_worker_arguments(parser)


def add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that select the executor."""
    workers = parser.add_argument_group("workers")
    workers.add_argument("--workers", type=int, metavar="N", help="local cores to use (default: all)")
    workers.add_argument("--dashboard", metavar="[HOST:]PORT", help="serve Dask's dashboard, on 127.0.0.1 by default")
    workers.add_argument("--scheduler", "--scheduler-file", metavar="ADDRESS|FILE", help="use this Dask cluster")
    workers.add_argument(
        "--wait", type=float, default=20, metavar="SECONDS", help="timeout for its first worker (default: 20)"
    )
    for option in ("--tls-ca-file", "--tls-cert", "--tls-key"):
        workers.add_argument(option, metavar="PEM", help="for a tls:// scheduler")


def _parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, got {text!r}")
    return int(index), int(count)


def check_has_inputs(args: argparse.Namespace) -> None:
    """Exit with a usage error unless there is an input or a manifest."""
    if not args.inputs and not args.manifest:
        args.usage_error("name an INPUT or a --manifest")


def create_options(args: argparse.Namespace) -> Options:
    """Return the run options. A field keeps its default if the command has no option of that name."""
    from wsinorm.engine.options import Options, list_paths

    check_has_inputs(args)
    parsed_fields = {field.name: getattr(args, field.name) for field in fields(Options) if hasattr(args, field.name)}
    transform_inputs = [getattr(args, name, None) for name in TRANSFORM_INPUT_OPTIONS]
    return Options(
        **parsed_fields,
        tls=(args.tls_ca_file, args.tls_cert, args.tls_key),
        processes=True,
        progress=not is_quiet(args),
        protected_paths=list_paths(*transform_inputs),
    )


def print_json(record: Mapping[str, object]) -> None:
    """Print one line of JSON, in which messages spell their parameters as options."""
    converted = {name: to_cli_text(value) if isinstance(value, str) else value for name, value in record.items()}
    print(json.dumps(converted), flush=True)


def get_exit_status(outcomes: Iterable[Outcome]) -> int:
    """Return 1 if any slide has failed, and otherwise 0."""
    return 1 if any(outcome.cause for outcome in outcomes) else 0


def run_transform(
    transform: Transform, args: argparse.Namespace, row_transform_factory: RowTransformFactory | None = None
) -> int:
    """Apply `transform` to the inputs, or only print the plan with --dry-run. Return the exit status."""
    from wsinorm.engine.cohort import write_cohort

    def print_outcome(outcome: Outcome) -> None:
        if args.json:
            print_json(outcome._asdict())

    options = create_options(args)
    if args.dry_run:
        return _print_dry_run(transform, args, options, row_transform_factory)
    outcomes = write_cohort(transform, args.inputs, args.output, options, print_outcome, row_transform_factory)
    return get_exit_status(outcomes)


def _print_dry_run(
    transform: Transform, args: argparse.Namespace, options: Options, row_transform_factory: RowTransformFactory | None
) -> int:
    """Print each slide's plan and the totals. Return 1 if any slide would fail."""
    from wsinorm.engine.dry_run import dry_run_cohort, format_dry_run_summary

    results = []
    for result in dry_run_cohort(transform, args.inputs, args.output, options, row_transform_factory):
        results.append(result)
        if args.json:
            print_json(result._asdict())
        else:
            print(to_cli_text(str(result)), flush=True)
    summary = format_dry_run_summary(results, options)
    if args.json:  # Standard output must contain only JSON.
        logger.info("%s", summary)
    else:
        print(to_cli_text(summary))
    return 1 if any(result.cause for result in results) else 0

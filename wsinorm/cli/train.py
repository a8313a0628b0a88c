"""The command `wsinorm train`: train an adversarial normalizer, or distill one to a per-pixel function."""

import argparse
import json
from typing import Any

from wsinorm.cli.logging_options import is_quiet

#: The options that conflict with --network.
TRAINING_OPTIONS = ("reference", "method", "minutes", "steps", "labels", "mpp", "width", "batch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    from wsinorm.learned.methods import METHODS
    from wsinorm.learned.settings import DEFAULT_STEPS, Training

    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="slides, images or directories in the source colors"
    )
    parser.add_argument(
        "--reference", nargs="+", action="extend", metavar="TARGET", help="the same, in the target colors"
    )
    parser.add_argument("--method", choices=METHODS, help="the network architecture")
    parser.add_argument(
        "-o", "--output", required=True, metavar="MODEL", help="the file to write, for normalize --model"
    )
    parser.add_argument("--minutes", type=float, metavar="N", help="train for this long")
    parser.add_argument(
        "--steps", type=int, metavar="N", help=f"training steps (default: {DEFAULT_STEPS}, or --minutes)"
    )
    parser.add_argument(
        "--labels", metavar="DIR", help="masks named as the images, for the task of ast (default: find nuclei)"
    )
    parser.add_argument("--distil", action="store_true", help="save a per-pixel color function instead of the network")
    parser.add_argument(
        "--network", metavar="MODEL", help="with --distil: distill this model or ONNX file, without training"
    )
    parser.add_argument("--mpp", type=float, help="the model's micrometers per pixel (default: the first source's)")
    parser.add_argument(
        "--source-mpp", type=float, metavar="MPP", help="the sources' pixel size, if their files lack it"
    )
    parser.add_argument(
        "--seed", type=int, default=Training.seed, help="for sampling and initial weights (default: %(default)s)"
    )
    parser.add_argument(
        "--width", type=int, metavar="N", help=f"channels per generator layer (default: {Training.width})"
    )
    parser.add_argument(
        "--batch", type=int, metavar="N", help=f"patches per domain and step (default: {Training.batch})"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output, and another run's checkpoint")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    """Train or distill a model, print its summary, and return the exit status."""
    summary = _distill_network(args) if args.network else _train_network(args)
    print(json.dumps(summary) if args.json else _format_summary(summary))
    return 0


def _distill_network(args: argparse.Namespace) -> dict[str, Any]:
    from wsinorm.learned import distil

    has_training_option = any(getattr(args, name) is not None for name in TRAINING_OPTIONS)
    if has_training_option or not args.distil:
        args.usage_error("--network requires --distil, and conflicts with every training option")
    return distil(
        args.network, args.sources, args.output, seed=args.seed, source_mpp=args.source_mpp, overwrite=args.overwrite
    )


def _train_network(args: argparse.Namespace) -> dict[str, Any]:
    from wsinorm.learned import Training, train

    if not (args.reference and args.method):
        args.usage_error("--reference and --method are required")
    settings = Training(
        method=args.method,
        steps=args.steps,
        minutes=args.minutes,
        seed=args.seed,
        width=Training.width if args.width is None else args.width,
        batch=Training.batch if args.batch is None else args.batch,
    )
    return train(
        args.sources,
        args.reference,
        args.output,
        settings,
        labels=args.labels,
        mpp=args.mpp,
        source_mpp=args.source_mpp,
        distilled=args.distil,
        overwrite=args.overwrite,
        progress=not is_quiet(args),
    )


def _format_summary(summary: dict[str, Any]) -> str:
    distance = summary.get("distance")
    if distance:
        return (
            f"{summary['output']}: distilled. Its colors differ from its network's by {distance['mean']:.2f} on "
            f"average, and by at most {distance['percentile_95']:.2f} in 95% of held-out tissue pixels (CIE76)."
        )
    pixel_size = f"{summary['mpp']:g} um/px" if summary["mpp"] else "an unknown pixel size"
    return f"{summary['output']}: {summary['method']}, trained for {summary['steps']} steps at {pixel_size}."

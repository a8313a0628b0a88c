"""The command `wsinorm normalize`."""

import argparse
import logging
import re
import shlex
from collections.abc import Sequence

from wsinorm.cli import fit_options, run_options
from wsinorm.errors import ReferenceMismatchError
from wsinorm.io.urls import Url

logger = logging.getLogger(__name__)

#: The options that concern only the fit and the colors.
FIT_OPTION_NAMES = ("reference", "source", "control", "profiles", "stains", "survey", "compatible")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    group = fit_options.add_arguments(parser, with_shared_fit=True)
    group.add_argument("--reference", metavar="REF", help="an image, a slide, a profile, or default, light or dark")
    group.add_argument("--control", metavar="SLIDE|PROFILE", help="an immunostain's control; it sets the gain on DAB")
    group.add_argument("--model", help="from `wsinorm train`, or an ONNX file, instead of a reference")
    group.add_argument("--profiles", metavar="DIR", help="take each slide's fit from `wsinorm inspect`")
    run_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Normalize the inputs, and return the exit status."""
    from wsinorm.api import create_normalizer

    transform, row_transform_factory = create_normalizer(
        args.reference, args.source, args.control, args.model, args.icc, fit_options.create_fit_options(args)
    )
    if transform.is_identity and args.method:
        _log_unused_options(args)
    try:
        return run_options.run_transform(transform, args, row_transform_factory)
    except ReferenceMismatchError as error:
        if error.reference_path is None:
            raise
        command = _build_matching_command(args.arguments, error.reference_path)
        logger.error("%s This command matches:\n%s", error.message, command)
        return 1


def _log_unused_options(args: argparse.Namespace) -> None:
    names = [f"--{name}" for name in FIT_OPTION_NAMES if getattr(args, name)]
    if args.pooled:
        names.append("--fit")
    if names:
        logger.info("--method none changes no color, so it does not use %s.", ", ".join(names))


def _build_matching_command(arguments: Sequence[str], reference_path: str) -> str:
    """Return the command line with `reference_path` instead of every option that selects the colors."""
    parser = argparse.ArgumentParser(add_help=False)
    for option in ("--reference", "--method", "--model"):
        parser.add_argument(option)
    parser.add_argument("--compatible", action="store_true")
    _, other_arguments = parser.parse_known_args(arguments)
    tokens = ["wsinorm", *map(_redact_argument, other_arguments)]
    end_of_options = tokens.index("--") if "--" in tokens else len(tokens)
    tokens[end_of_options:end_of_options] = ["--reference", reference_path]
    return shlex.join(tokens)


def _redact_argument(argument: str) -> str:
    """Mark a removed secret, so that the command cannot silently read another version of the slide."""
    attached_option = re.match(r"--[\w-]+=|-o", argument)
    option = attached_option[0] if attached_option else ""
    value = argument[len(option) :]
    if "://" not in value or not Url(value).has_secret:
        return argument
    return f"{option}<complete URL of {Url(value)}>"

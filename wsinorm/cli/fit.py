"""The command `wsinorm fit`."""

import argparse
import logging
from typing import TYPE_CHECKING

from wsinorm.cli import fit_options
from wsinorm.errors import Parameter, prefix_errors
from wsinorm.io import storage

if TYPE_CHECKING:
    from wsinorm.methods.profile import Profile

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="slides, images or directories; several are pooled")
    parser.add_argument("-o", "--output", required=True, metavar="PROFILE.json", help="a path or a URL")
    parser.add_argument("--overwrite", action="store_true", help="replace a different profile")
    parser.add_argument("--scene", type=int, metavar="N", help="this scan of a file that holds several, from 1")
    parser.add_argument("--icc", action="store_true", help="convert to sRGB first, through the slide's ICC profile")
    parser.add_argument("--json", action="store_true", help="also print the profile")
    group = fit_options.add_arguments(parser, with_shared_fit=False)
    group.add_argument(
        "--max-densities",
        type=float,
        nargs=2,
        metavar=("H", "E"),
        help="with --stains and no INPUT: another tool's fit",
    )


def run(args: argparse.Namespace) -> int:
    """Fit and save a profile, and return the exit status."""
    _check_usage(args)

    from wsinorm.engine.auto_stains import get_fitted_stain_set
    from wsinorm.io.writers.overwrite_policy import InputPaths, prepare_output_file
    from wsinorm.methods.profile import FLAG_DESCRIPTIONS
    from wsinorm.methods.settings import is_auto_stains

    output_path = storage.normalize_path(args.output)
    profile = _create_profile(args)
    profile_json = profile.to_json()
    if not _has_content(output_path, profile_json.encode()):  # Repeating the same fit needs no --overwrite.
        profile.save(prepare_output_file(output_path, args.overwrite, InputPaths(args.inputs)))
    stain_set = get_fitted_stain_set(profile) if is_auto_stains(args.stains) else None
    logger.info("%s: written%s", output_path, f", as {stain_set}" if stain_set else "")
    for flag in profile.flags:
        logger.info("  %s: %s", flag, FLAG_DESCRIPTIONS[flag])
    if args.json:
        print(profile_json, end="")
    return 0


def _check_usage(args: argparse.Namespace) -> None:
    if bool(args.inputs) == bool(args.max_densities):
        args.usage_error("name an INPUT, or else give --stains and --max-densities")
    if args.max_densities and (args.icc or args.scene or args.survey):
        args.usage_error("--icc, --scene and --survey apply only to an INPUT, and --max-densities reads none")
    if not args.output.lower().endswith(".json"):
        args.usage_error(f"--output must end in .json, got {args.output}")


def _create_profile(args: argparse.Namespace) -> Profile:
    if args.inputs:
        from wsinorm.engine.profile_resolver import resolve_requested_profile

        return resolve_requested_profile(args.inputs, args.icc, args.scene, fit_options.create_fit_options(args))

    from wsinorm.methods.baselines.external_reference import create_external_reference

    with prefix_errors(t"{Parameter('stains')}"):
        return create_external_reference(args.stains, args.max_densities, args.method or "macenko")


def _has_content(path: str, content: bytes) -> bool:
    if not (storage.exists(path) and storage.is_file(path)):
        return False
    return storage.read_bytes(path, 0, len(content) + 1) == content  # The extra byte detects a longer file.

"""The options of every command that fits a profile."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wsinorm.methods.settings import FitOptions


def add_arguments(
    parser: argparse.ArgumentParser, *, with_shared_fit: bool, with_auto: bool = True, with_none: bool = True
) -> argparse._ArgumentGroup:
    """Add the group "stains" and return it.

    `with_shared_fit` adds --source and --fit. `with_auto` and `with_none` list those values in the help.
    """
    method_help = "rfcc (default), macenko, reinhard, vahadane, khan, ..."
    if with_none:
        method_help += ", or none: the source's pixels"
    stains_help = "he, hdab, hed, pas, other (only the background), a number of stains, or vectors 'r,g,b;r,g,b'"
    if with_auto:
        stains_help = f"auto (each slide as it is recognized), {stains_help}"
    group = parser.add_argument_group("stains")
    group.add_argument("--method", metavar="M", help=method_help)
    group.add_argument("--stains", help=stains_help)
    group.add_argument("--survey", choices=["sample", "all"], help="fit on a sample of the tissue (default), or all")
    group.add_argument("--compatible", action="store_true", default=None, help="fit all pixels, as TIAToolbox does")
    if with_shared_fit:
        shared_fit = group.add_mutually_exclusive_group()
        shared_fit.add_argument("--source", metavar="PROFILE|SLIDE", help="one fit for all inputs, as for its patches")
        shared_fit.add_argument(
            "--fit",
            dest="pooled",
            type=_parse_is_pooled,
            default=False,
            metavar="each|pooled",
            help="pooled: one fit of all inputs",
        )
    return group


def _parse_is_pooled(text: str) -> bool:
    if text not in ("each", "pooled"):
        raise argparse.ArgumentTypeError(f"expected each or pooled, got {text!r}")
    return text == "pooled"


def create_fit_options(args: argparse.Namespace) -> FitOptions:
    """Return the fit options. An omitted option is None."""
    from wsinorm.methods.settings import FitOptions

    return FitOptions(method=args.method, stains=args.stains, survey=args.survey, compatible=args.compatible)

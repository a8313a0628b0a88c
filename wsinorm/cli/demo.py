"""The command `wsinorm demo`."""

import argparse

from wsinorm.cli.logging_options import is_quiet


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("slide", nargs="?", metavar="SLIDE", help="your slide or image (default: a synthetic slide)")
    parser.add_argument("-o", "--output", default="wsinorm-demo", metavar="DIR", help="default: %(default)s")
    parser.add_argument("--overwrite", action="store_true", help="replace another job's output in DIR")


def run(args: argparse.Namespace) -> int:
    """Run the demo, print the path of its comparison image, and return the exit status."""
    from wsinorm.qc.demo import run_demo

    image_path = run_demo(args.slide, args.output, overwrite=args.overwrite, progress=not is_quiet(args))
    if image_path is None:
        return 1
    print(f"Before and after: {image_path}")
    return 0

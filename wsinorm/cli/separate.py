"""The command `wsinorm separate`."""

import argparse
from collections.abc import Mapping
from dataclasses import replace

from wsinorm.cli import fit_options, run_options
from wsinorm.errors import TableError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    fit_options.add_arguments(parser, with_shared_fit=True, with_auto=False, with_none=False)
    run_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Separate the stains of the inputs, and return the exit status."""
    from wsinorm.engine.transforms.separator import Separator

    def create_separator(row_overrides: Mapping[str, str]) -> Separator:
        if "reference" in row_overrides or "control" in row_overrides:
            raise TableError("a reference or a control has no effect on separating. Empty those manifest cells.")
        # The shared source was fitted for the command's stains, so it does not apply to a row with its own.
        default_source = None if "stains" in row_overrides else args.source
        source = row_overrides.get("source", default_source)
        stains = row_overrides.get("stains", args.stains)
        row_fit_options = replace(fit_options.create_fit_options(args), stains=stains)
        return Separator.from_options(source, args.icc, row_fit_options)

    return run_options.run_transform(create_separator({}), args, create_separator)

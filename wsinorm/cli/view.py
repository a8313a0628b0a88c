"""The command `wsinorm view`."""

import argparse
import logging
from contextlib import suppress

from wsinorm.cli import fit_options, run_options

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help="slides, their finished outputs, or directories")
    parser.add_argument("--manifest", metavar="CSV", help="a table with a path column")
    parser.add_argument(
        "--reference", metavar="REF", help="the initial reference: a slide, a profile, or default, light or dark"
    )
    parser.add_argument("--icc", action="store_true", help="convert to sRGB first, through the slide's ICC profile")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any free port)")
    parser.add_argument("--no-browser", action="store_true", help="only print the URL")
    fit_options.add_arguments(parser, with_shared_fit=False)


def run(args: argparse.Namespace) -> int:
    """Print the viewer's URL, and serve it until interrupted. Return the exit status."""
    run_options.check_has_inputs(args)

    import asyncio
    import webbrowser

    from wsinorm.qc.view.catalog import SlideCatalog
    from wsinorm.qc.view.server import Viewer, serve_viewer

    catalog = SlideCatalog(args.inputs, args.manifest, args.reference, args.icc, fit_options.create_fit_options(args))
    viewer = Viewer(catalog)

    def on_listening(base_url: str) -> None:
        print(f"{base_url}?token={viewer.token}", flush=True)  # Not logged, so that no log file contains the token.
        logger.info("Anyone who has this URL and can reach the port can see the slides. Stop with Ctrl-C.")
        viewer.thread_pool.submit(viewer.fit_first_slide)
        if not args.no_browser:
            viewer.thread_pool.submit(webbrowser.open, f"{base_url}?ticket={viewer.ticket}")

    with suppress(KeyboardInterrupt):
        asyncio.run(serve_viewer(viewer, args.port, on_listening))
    return 0

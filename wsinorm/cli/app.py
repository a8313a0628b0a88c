"""The entry point: the command registry, argument parsing, process setup and error reporting.

Command modules import the library inside their functions, so that `wsinorm --help` loads nothing heavy.
"""

import argparse
import gc
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import NamedTuple

from wsinorm.cli import classify, demo, evaluate, fit, info, inspect, normalize, report, separate, train, verify, view
from wsinorm.cli.logging_options import add_log_file, add_logging_arguments, log_to_console
from wsinorm.errors import UsageError, WsinormError, format_error, to_cli_text
from wsinorm.io import storage
from wsinorm.io.urls import Url
from wsinorm.version import __version__

logger = logging.getLogger(__name__)


class Command(NamedTuple):
    """A subcommand of `wsinorm`."""

    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    #: Returns the exit status.
    run: Callable[[argparse.Namespace], int]


COMMANDS = {
    "inspect": Command("fit a cohort, find its outliers, and suggest a reference", inspect.add_arguments, inspect.run),
    "view": Command("pan and zoom through slides, before and after, in a browser", view.add_arguments, view.run),
    "normalize": Command("give slides or images the colors of a reference", normalize.add_arguments, normalize.run),
    "fit": Command("write a slide's profile, or one pooled from several", fit.add_arguments, fit.run),
    "separate": Command("write a density channel for each stain", separate.add_arguments, separate.run),
    "info": Command("describe a slide, a profile or an output", info.add_arguments, info.run),
    "verify": Command("check that outputs are complete and undamaged", verify.add_arguments, verify.run),
    "report": Command("write a page that shows outputs before and after", report.add_arguments, report.run),
    "evaluate": Command("compare methods on your own images", evaluate.add_arguments, evaluate.run),
    "classify": Command(
        "train and apply a classifier of epithelium against stroma", classify.add_arguments, classify.run
    ),
    "train": Command("train a learned normalizer", train.add_arguments, train.run),
    "demo": Command(
        "normalize a synthetic slide, or yours, and draw it before and after", demo.add_arguments, demo.run
    ),
}
#: These always run Numba kernels and never need SciPy's BLAS in them, so they start Numba without it.
JIT_COMMANDS = ("normalize", "inspect", "view", "fit", "separate", "demo")
COMPILING_NOTICE = "Compiling wsinorm's kernels for this processor. This takes some seconds, on first use only."
TRACEBACK_VARIABLE = "WSINORM_TRACEBACK"


def run_and_exit() -> None:
    """Run the console script, and exit with its status."""
    gc.set_threshold(50_000)  # Imports create many objects that live until exit, and that no collection needs to visit.
    exit_status = main()
    if "torch" not in sys.modules:  # After a freeze, its extension modules would report their objects as leaks.
        gc.freeze()
    sys.exit(exit_status)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    is_training = arguments[:1] == ["train"] or arguments[:2] == ["classify", "train"]
    if not is_training:
        # The workers provide the parallelism. BLAS threads would only compete with them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if "--traceback" in arguments:  # It is removed before parsing, so that it is valid in any position.
        arguments.remove("--traceback")
        os.environ[TRACEBACK_VARIABLE] = "1"  # Worker processes inherit this.
    args = _parse_arguments(arguments)

    _disable_library_logs()
    signal.signal(signal.SIGTERM, _raise_keyboard_interrupt)
    with ExitStack() as log_handlers:
        log_handlers.enter_context(log_to_console(args))
        return _run_command(args, log_handlers)


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="wsinorm", description="Stain normalization of whole-slide images.")
    parser.add_argument("--version", action="version", version=f"wsinorm {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary.capitalize()}.",
            epilog="--traceback shows the stack trace of an error.",
        )
        if arguments[:1] == [name]:  # The options of other commands would only cost start-up time.
            subparser.set_defaults(usage_error=subparser.error, arguments=arguments)
            command.add_arguments(subparser)
            add_logging_arguments(subparser)
    try:
        wrapped_arguments = _wrap_secret_urls(arguments)
    except WsinormError as error:
        parser.error(to_cli_text(error.message))
    return parser.parse_args(wrapped_arguments)


def _run_command(args: argparse.Namespace, log_handlers: ExitStack) -> int:
    """Run the selected command, and convert any exception to a one-line error and an exit status."""
    try:
        add_log_file(args, log_handlers)
        logger.debug("wsinorm %s: running the command %s", __version__, args.command)
        if getattr(args, "output", None):
            storage.normalize_output_path(args.output)  # Rejects a URL with credentials before any work is done.
        if args.command in JIT_COMMANDS and threading.active_count() == 1:
            _start_jit()
        return COMMANDS[args.command].run(args)
    except KeyboardInterrupt as interrupt:
        logger.error("stopped. Run the same command again to resume.")
        signal_number = interrupt.args[0] if interrupt.args else signal.SIGINT
        return 128 + signal_number
    except UsageError as error:
        return args.usage_error(to_cli_text(error.message))
    except Exception as error:  # The top-level handler: a traceback is shown only on request.
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        logger.error("%s", format_error(error))
        return 1


def _start_jit() -> None:
    from wsinorm._utils import jit

    jit.announce_compiling(lambda: logger.info(COMPILING_NOTICE))
    jit.start_without_blas()


def _wrap_secret_urls(arguments: Sequence[str]) -> list[str]:
    """Convert each URL with a query or a password to a `Url`, so that neither argparse nor a command can print them."""
    wrapped_arguments = []
    for argument in arguments:
        # argparse would split "--option=URL" and "-oURL" into plain strings.
        attached_option = re.match(r"--[\w-]+=|-\w=?", argument)
        option = attached_option[0] if attached_option else ""
        value = argument.removeprefix(option)
        url = Url(value) if storage.is_url(value) and not value.startswith("file://") else None
        if url is None or not url.has_secret:
            wrapped_arguments.append(argument)
        elif option:
            wrapped_arguments += [option.removesuffix("="), url]
        else:
            wrapped_arguments.append(url)
    return wrapped_arguments


def _raise_keyboard_interrupt(signal_number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt(signal_number)


def _disable_library_logs() -> None:
    """Silence libraries whose log records would duplicate the command's one-line error."""
    if os.environ.get(TRACEBACK_VARIABLE):
        return
    for name in ("tifffile", "pydicom", "asyncio", "tornado"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")

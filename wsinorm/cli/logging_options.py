"""The options -v, -q and --log-file, which every command has."""

import argparse
import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import override

from wsinorm._utils.console import ConsoleHandler, attach_handler
from wsinorm._utils.redaction import redact_urls
from wsinorm.errors import OutputError, to_cli_text

FILE_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


class CommandFormatter(logging.Formatter):
    """Spells the parameters in a record's arguments as command-line options."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        record = copy.copy(record)
        if isinstance(record.args, tuple):
            record.args = tuple(to_cli_text(value) if isinstance(value, str) else value for value in record.args)
        return redact_urls(super().format(record))


def add_logging_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options. They have no defaults, so that a subcommand's parser does not reset its parent's values."""
    group = parser.add_argument_group("logging", argument_default=argparse.SUPPRESS)
    level = group.add_mutually_exclusive_group()
    level.add_argument("-v", "--verbose", action="store_true", default=argparse.SUPPRESS, help="also log each step")
    level.add_argument(
        "-q", "--quiet", action="store_true", default=argparse.SUPPRESS, help="log only warnings and errors"
    )
    group.add_argument("--log-file", metavar="FILE", help="also append the log to this file, with timestamps")


def is_quiet(args: argparse.Namespace) -> bool:
    """Return whether progress is hidden."""
    return getattr(args, "quiet", False)


def get_tqdm_disable(args: argparse.Namespace) -> bool | None:
    """Return tqdm's `disable` argument: True with -q, and otherwise None, which shows a bar on a terminal only."""
    return True if is_quiet(args) else None


@contextmanager
def log_to_console(args: argparse.Namespace) -> Iterator[None]:
    """Show the package's log on standard error."""
    handler = ConsoleHandler(logging.WARNING if is_quiet(args) else _get_level(args))
    handler.setFormatter(CommandFormatter())
    with attach_handler(handler):
        yield


def add_log_file(args: argparse.Namespace, stack: ExitStack) -> None:
    """Append the log to the --log-file, if there is one, until `stack` is closed. -q does not apply to it."""
    path = getattr(args, "log_file", None)
    if path is None:
        return
    try:
        handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise OutputError(f"{path}: cannot open the log file ({error.strerror}). Choose another path.") from error
    handler.setLevel(_get_level(args))
    handler.setFormatter(CommandFormatter(FILE_FORMAT))
    stack.enter_context(attach_handler(handler))


def _get_level(args: argparse.Namespace) -> int:
    return logging.DEBUG if getattr(args, "verbose", False) else logging.INFO

"""What is logged to standard error: the package's records on request, and no other library's."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

package_logger = logging.getLogger("wsinorm")


class ConsoleHandler(logging.Handler):
    """Writes each record to standard error, above any progress bar. An error starts with "wsinorm: "."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "wsinorm: " if record.levelno >= logging.ERROR else ""
        line = prefix + self.format(record)
        if "tqdm" in sys.modules:  # Otherwise no bar exists, and the import would cost 30 ms.
            from tqdm import tqdm

            tqdm.write(line, sys.stderr)
        else:
            print(line, file=sys.stderr)
        sys.stderr.flush()


@contextmanager
def attach_handler(handler: logging.Handler) -> Iterator[None]:
    """Send the package's records of at least `handler.level` to `handler`, and not to the root logger."""
    previous_level = package_logger.level
    previous_propagate = package_logger.propagate
    package_logger.setLevel(min(handler.level, package_logger.getEffectiveLevel()))
    package_logger.propagate = False
    package_logger.addHandler(handler)
    try:
        yield
    finally:
        package_logger.removeHandler(handler)
        package_logger.propagate = previous_propagate
        package_logger.setLevel(previous_level)
        handler.close()


@contextmanager
def show_log(enabled: bool) -> Iterator[None]:
    """Show the log from level INFO if `enabled` is set, unless the command or an outer call does so already."""
    if not enabled or any(isinstance(handler, ConsoleHandler) for handler in package_logger.handlers):
        yield
        return
    with attach_handler(ConsoleHandler(logging.INFO)):
        yield


@contextmanager
def mute_unhandled_log(logger_name: str) -> Iterator[None]:
    """Keep a library's records from standard error, where `logging` prints them if the program has set no handler."""
    handler = logging.NullHandler()
    logging.getLogger(logger_name).addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger(logger_name).removeHandler(handler)

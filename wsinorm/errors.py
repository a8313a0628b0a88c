"""The exceptions and the warning that users are meant to read.

A message that refers to a parameter is a t-string, so that the command can show the parameter as an option::

    raise OverwriteError(t"{path}: this exists already. Pass {Parameter('overwrite', True)} to replace it.")
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from string.templatelib import Template

from wsinorm._utils.messages import Message as Message
from wsinorm._utils.messages import Parameter as Parameter
from wsinorm._utils.messages import to_cli_text as to_cli_text


class WsinormError(ValueError):
    """The base of all errors. Its one-line message names the subject, the cause and the remedy."""

    def __init__(self, message: Template | str) -> None:
        super().__init__(Message(message))

    @property
    def message(self) -> Message:
        """The text, with the parameters that it refers to."""
        message: Message = self.args[0]
        return message

    @property
    def parameter(self) -> str | None:
        """The name of the first parameter that the message refers to, if there is one."""
        parameters = self.message.parameters
        return parameters[0].name if parameters else None


class WsinormWarning(UserWarning):
    """A result was computed, but a QC flag applies to it. The message starts with the flag's name."""


class InvalidArgumentError(WsinormError):
    """An argument's value is invalid, or does not suit the input."""


class UsageError(InvalidArgumentError):
    """Arguments are out of range or conflict, whatever the input. The command then shows its usage."""


class MissingDependencyError(WsinormError):
    """The feature needs an extra that is not installed."""


class InputError(WsinormError):
    """An input cannot be used."""


class InputNotFoundError(InputError):
    """An input does not exist, or cannot be reached."""


class UnsupportedInputError(InputError):
    """An input is intact, but its format, channels or size are not supported."""


class DamagedFileError(InputError):
    """A slide, an output or a stored document is truncated or corrupt."""


class ReadError(InputError):
    """Pixels could not be read from an input that did open. A retry may succeed."""


class FileChangedError(ReadError):
    """A file was replaced or deleted while it was in use. A retry could mix two versions, so none is made."""


class TableError(InputError):
    """A manifest or another CSV file is malformed or ambiguous."""


class MissingColumnError(TableError):
    """A CSV file lacks a required column."""


class StainMismatchError(InputError):
    """An image does not show the expected stain."""

    def __init__(self, message: Template | str, reason: str = "", stains: str | None = None) -> None:
        super().__init__(message)
        #: The value of `stains` that applies to the image: "hdab", "pas" or "other". None if none does.
        self.stains = stains
        #: What the image looks like, as a clause without figures or advice, so that it is equal for many images.
        self.reason = reason


class ProfileError(WsinormError):
    """A profile is invalid, or has too little tissue to be a reference."""


class ProfileMismatchError(ProfileError):
    """A profile was fitted with another method, other stains or other settings than it is used with."""


class ModelError(WsinormError):
    """A learned normalizer, a classifier or an encoder cannot be loaded, trained or applied."""


class OutputError(WsinormError):
    """An output cannot be written."""


class DiskSpaceError(OutputError):
    """The disk has too few free bytes or inodes."""


class OverwriteError(OutputError):
    """The overwrite policy forbids a write. Nothing has been changed."""


class OutdatedOutputError(OverwriteError):
    """An outdated output may not be replaced without `overwrite`."""


class LeaseHeldError(OverwriteError):
    """Another run is writing the output."""


class ReferenceMismatchError(OverwriteError):
    """A run requests another method or reference than its output directory has."""

    def __init__(self, message: Template | str, reference_path: str | None = None) -> None:
        super().__init__(message)
        #: The value of `reference` that matches the directory, if there is one.
        self.reference_path = reference_path


class ClusterError(WsinormError):
    """A Dask scheduler or worker is unreachable, incompatible or failing."""


def format_error(error: BaseException) -> Message:
    """Return any exception as one line, without URL secrets."""
    if isinstance(error, WsinormError):
        message = error.message
    elif isinstance(error, OSError) and error.strerror:
        message = Message(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    else:
        message = Message(f"{type(error).__name__}: {error}")
    return message.join_lines()


@contextmanager
def prefix_errors(subject: Template | object) -> Iterator[None]:
    """Start the message of each WsinormError that is raised inside with `subject`, such as a file's path."""
    try:
        yield
    except WsinormError as error:
        prefix = Message(subject, ": ") if isinstance(subject, Template) else Message(t"{subject}: ")
        if not error.message.startswith(prefix):
            error.args = (Message(prefix, error.message),)
        raise


def warn(message: Template | str) -> None:
    """Issue a WsinormWarning that points at the line which called wsinorm."""
    package_directory = os.path.dirname(__file__) + os.sep
    warnings.warn(str(Message(message)), WsinormWarning, skip_file_prefixes=(package_directory,))

"""Messages that refer to parameters, which Python spells `source_mpp` and the command line `--source-mpp`."""

from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert
from typing import Self

from wsinorm._utils.redaction import redact_urls


@dataclass(frozen=True)
class Parameter:
    """A parameter by its Python name, optionally with a value. The value True stands for a switch."""

    name: str
    value: object = None

    def __str__(self) -> str:
        if self.value is None:
            return self.name
        return f'{self.name}="{self.value}"' if isinstance(self.value, str) else f"{self.name}={self.value}"

    def to_option(self) -> str:
        """Return the command-line spelling."""
        option = f"--{self.name.replace('_', '-')}"
        return option if self.value is None or self.value is True else f"{option} {self.value}"


class Message(str):
    """Text in its Python spelling, which keeps its parameters as data so that `to_cli_text` can respell them.

    Build it from a t-string, which may interpolate a `Parameter`, another `Message` or an error that has one. An
    f-string or a string method gives plain text, without the parameters. URL secrets are removed.
    """

    parts: tuple[str | Parameter, ...]

    def __new__(cls, *sources: Template | Parameter | str) -> Self:
        """Concatenate `sources`."""
        parts: list[str | Parameter] = []
        for source in sources:
            for part in _split_parts(source):
                if isinstance(part, str) and parts and isinstance(parts[-1], str):
                    parts[-1] += part
                else:
                    parts.append(part)
        parts = [redact_urls(part) if isinstance(part, str) else part for part in parts]
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = tuple(parts)
        return message

    def __reduce__(self) -> tuple[type[Self], tuple[str | Parameter, ...]]:
        return type(self), self.parts

    @property
    def parameters(self) -> list[Parameter]:
        """The parameters that the text refers to, in order."""
        return [part for part in self.parts if isinstance(part, Parameter)]

    def removeprefix(self, prefix: str, /) -> Message:
        """Remove `prefix` from the leading text, and keep the parameters."""
        if not self.parts or isinstance(self.parts[0], Parameter):
            return self
        return Message(self.parts[0].removeprefix(prefix), *self.parts[1:])

    def join_lines(self) -> Message:
        """Return the message with spaces in place of its line breaks."""
        return Message(
            *(part.replace("\n", " ").replace("\r", "") if isinstance(part, str) else part for part in self.parts)
        )


def to_cli_text(text: str) -> str:
    """Return `text` with its parameters as command-line options. Commands, pages and stored files show this."""
    if not isinstance(text, Message):
        return text
    return "".join(part.to_option() if isinstance(part, Parameter) else part for part in text.parts)


def _split_parts(source: Template | Parameter | str) -> list[str | Parameter]:
    if isinstance(source, Message):
        return list(source.parts)
    if isinstance(source, Parameter):
        return [source]
    if isinstance(source, str):
        return [str(source)]
    parts = []
    for item in source:
        parts += _split_parts(_evaluate_interpolation(item) if isinstance(item, Interpolation) else item)
    return parts


def _evaluate_interpolation(interpolation: Interpolation) -> Parameter | str:
    value = interpolation.value
    if isinstance(value, BaseException) and value.args and isinstance(value.args[0], Message):
        value = value.args[0]
    if isinstance(value, Parameter | Message) and not interpolation.conversion:
        return value
    return format(convert(value, interpolation.conversion), interpolation.format_spec)

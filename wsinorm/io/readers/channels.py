"""The interpretation of a file's channels: their order, their full scale, and whether they are fluorescence.

Without the last check, three fluorescence channels would be read as red, green and blue.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.pixels import Pixels, convert_to_uint8, infer_full_scale, split_alpha
from wsinorm.errors import UnsupportedInputError
from wsinorm.io.readers.scenes import Series

RGB_NAMES = ("red", "green", "blue")
#: The channel that each abbreviation or display color denotes.
_CHANNEL_ALIASES = {
    "r": "red",
    "g": "green",
    "b": "blue",
    "a": "alpha",
    "ff0000": "red",
    "00ff00": "green",
    "0000ff": "blue",
}
_AXIS_DESCRIPTIONS = {"z": "focal planes", "t": "time points"}

_FLUOROPHORE = re.compile(
    r"(?<![a-z])(dapi|hoechst|fitc|tritc|e?[gycr]fp|mcherry|tdtomato|texas ?red|rhodamine|phalloidin|draq\d|sytox"
    r"|cy ?[2357]|alexa|af ?\d{3}|opal|atto ?\d{3}|dylight|autofluorescence)(?![a-z])",
    re.IGNORECASE,
)
_BRIGHT_FIELD_NAME = re.compile(r"bright[ _-]?field|^(tl|bf)\b", re.IGNORECASE)
_RGB_NAME = re.compile(r"r|g|b|red|green|blue", re.IGNORECASE)
_FLUORESCENCE_MODE = re.compile(r"Fluorescence|Confocal|MultiPhoton|TotalInternalReflection|TIRF|SPIM")


class ChannelLayout(NamedTuple):
    """The mapping from a file's samples to 8-bit RGB."""

    #: The channel indices of red, green, blue, and alpha if there is one.
    order: list[int]
    #: The sample value of white. It is fixed for the whole slide, so that a dark tile is never scaled differently.
    full_scale: int

    def to_pixels(self, samples: NDArray[Any]) -> Pixels:
        """Convert samples of shape (height, width, channels) to uint8 pixels."""
        if self.order != list(range(samples.shape[-1])):
            samples = samples.take(self.order, axis=-1)
        return split_alpha(convert_to_uint8(samples, self.full_scale))


def detect_channel_layout(
    scan: Series,
    channel_count: int,
    dtype: np.dtype[Any],
    read_samples: Callable[[], NDArray[Any]],
    has_alpha: bool | None = None,
) -> ChannelLayout:
    """Determine the channel layout from the metadata, and from the pixels where that is insufficient.

    Parameters
    ----------
    scan
        The image's metadata.
    channel_count
        3 or 4.
    dtype
        The data type of the samples.
    read_samples
        Returns a part of the image, shape (height, width, channel_count). It is called at most once.
    has_alpha
        Whether the file declares a fourth channel as alpha, or None if it declares nothing.
    """
    get_samples = cache(read_samples)
    order = [0, 1, 2]
    channel_names = _find_rgb_channel_names(scan.channels) if len(scan.channels) == channel_count else None
    if channel_names:
        order = [channel_names.index(name) for name in RGB_NAMES]
        if "alpha" in channel_names:
            has_alpha = True
        elif not has_alpha:
            has_alpha = None  # Named channels take precedence over a TIFF's unspecified extra sample.
    full_scale = 255
    if dtype != np.uint8:
        full_scale = _get_full_scale(get_samples()[..., order], dtype, scan.significant_bits or 0)
    if channel_count == 4:
        [fourth_index] = {0, 1, 2, 3} - set(order)
        if has_alpha is None:
            opaque_fraction = (get_samples()[..., fourth_index] == full_scale).mean()
            has_alpha = opaque_fraction > 0.5
        if has_alpha:
            order.append(fourth_index)
    return ChannelLayout(order, full_scale)


def _find_rgb_channel_names(channels: Sequence[tuple[str, str]]) -> list[str] | None:
    """Return a name for each channel, if their labels or else their display colors include red, green and blue."""
    labels = [label for label, _ in channels]
    colors = [color for _, color in channels]
    for identifiers in (labels, colors):
        names = [_CHANNEL_ALIASES.get(text.lower(), text.strip().lower()) for text in identifiers]
        if set(RGB_NAMES) <= set(names):
            return names
    return None


def _get_full_scale(samples: NDArray[Any], dtype: np.dtype[Any], significant_bits: int) -> int:
    """Return the maximum of `significant_bits` if `samples`, shape (height, width, 3), fit it. Otherwise infer it."""
    is_valid_depth = dtype.kind in "ui" and 8 <= significant_bits < 8 * dtype.itemsize
    if is_valid_depth and samples.max() < 2**significant_bits:
        return 2**significant_bits - 1
    return infer_full_scale(samples)


def create_not_rgb_error(axis_lengths: Mapping[str, int]) -> UnsupportedInputError:
    """Return the error for a valid image whose `axis_lengths` are not those of one RGB plane."""
    for axis, description in _AXIS_DESCRIPTIONS.items():
        length = axis_lengths.get(axis, 1)
        if length > 1:
            return UnsupportedInputError(
                f"this is not one RGB image: it has {length} {description}. Export one of them, as with "
                f"`bfconvert -{axis} 0 IN OUT.ome.tiff`."
            )
    layout = ", ".join(f"{axis} {length}" for axis, length in axis_lengths.items())
    return UnsupportedInputError(
        f"this is not one RGB image (its axes are {layout}). Export one bright-field plane as RGB."
    )


def find_fluorophore(channel_names: Iterable[str]) -> str | None:
    """Return the evidence in `channel_names`, if any. It quotes only the fluorophore, as a name is free text."""
    for name in channel_names:
        match = _FLUOROPHORE.search(name)
        if match:
            return f"a channel is named {match[0]}"
    return None


def find_ome_fluorescence(channels: Iterable[Mapping[str, str]]) -> str | None:
    """Return the evidence of fluorescence in the attributes of an image's OME-XML `Channel` elements, if any."""
    for channel in channels:
        evidence = _find_channel_fluorescence(channel)
        if evidence:
            return evidence
    return None


def _find_channel_fluorescence(channel: Mapping[str, str]) -> str | None:
    name = channel.get("Name", "")
    if channel.get("ContrastMethod") == "Fluorescence":
        return "a channel's ContrastMethod is Fluorescence"
    # Converters fill in the attributes below for bright-field channels too.
    if channel.get("ContrastMethod") == "Brightfield" or channel.get("IlluminationType") == "Transmitted":
        return None
    if _BRIGHT_FIELD_NAME.search(name) or _BRIGHT_FIELD_NAME.search(channel.get("Fluor", "")):
        return None
    if channel.get("IlluminationType") == "Epifluorescence":
        return "a channel's IlluminationType is Epifluorescence"
    mode = _FLUORESCENCE_MODE.search(channel.get("AcquisitionMode", ""))
    if mode:
        return f"a channel's AcquisitionMode is {mode[0]}"
    # A color camera's channels may state the wavelengths of its filters.
    is_color_channel = channel.get("SamplesPerPixel") in ("3", "4") or _RGB_NAME.fullmatch(name)
    if not is_color_channel:
        for attribute in ("Fluor", "ExcitationWavelength", "EmissionWavelength"):
            if channel.get(attribute):
                return f"a channel has the attribute {attribute}"
    return find_fluorophore([name, channel.get("Fluor", "")])


def find_qptiff_fluorescence(descriptions: Sequence[str], samples_per_pixel: int) -> str | None:
    """Return the evidence of fluorescence in a TIFF series, given the ImageDescription of each of its pages.

    A bright-field QPTIFF has RGB pages. Any other has one grayscale page per filter or unmixed component.
    """
    if samples_per_pixel != 1 or not any("<PerkinElmer-QPI-ImageDescription" in text for text in descriptions):
        return None
    matches = [re.search(r"<Name>([^<]*)</Name>", text) for text in descriptions]
    channel_names = tuple(match[1].lower() if match else "" for match in matches)
    if channel_names == RGB_NAMES:
        return None
    return "it is a QPTIFF with one grayscale page per channel"


def reject_fluorescence(evidence: str | None) -> None:
    """Raise `UnsupportedInputError` if there is `evidence` of fluorescence."""
    if evidence:
        raise UnsupportedInputError(
            f"this is a fluorescence image: {evidence}. Only bright-field RGB images can be normalized."
        )

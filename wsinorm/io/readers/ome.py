"""OME metadata: the images in OME-XML, and the axes and scales in an entry of OME-NGFF 0.1 to 0.6's `multiscales`."""

from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree.ElementTree import Element, ParseError, fromstring

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Size
from wsinorm.errors import DamagedFileError
from wsinorm.io.readers.channels import find_ome_fluorescence
from wsinorm.io.readers.scenes import Series
from wsinorm.io.readers.slide import Mpp
from wsinorm.io.readers.spacing import Spacing, convert_to_micrometers, parse_mpp, parse_positive_number

type Metadata = Mapping[str, Any]


def parse_ome_images(xml: str | bytes) -> list[Series]:
    """Return the metadata of each `Image` element of an OME-XML document."""
    try:
        root = fromstring(xml)
    except (ParseError, ValueError, LookupError) as error:
        raise DamagedFileError(f"the OME-XML is damaged ({error}). Export the image again.") from error
    powers_by_id = {
        objective.get("ID"): parse_positive_number(objective.get("NominalMagnification"))
        for objective in root.iterfind(".//{*}Objective")
    }
    images = root.findall("{*}Image")
    # An image that references no objective is assigned one only if that is unambiguous.
    default_power = None
    if len(powers_by_id) == 1 and (len(images) == 1 or root.find(".//{*}ObjectiveSettings") is None):
        [default_power] = powers_by_id.values()
    parsed_images = []
    for image in images:
        settings = image.find("{*}ObjectiveSettings")
        objective_power = default_power if settings is None else powers_by_id.get(settings.get("ID"))
        parsed_images.append(_parse_image(image, objective_power))
    return parsed_images


def _parse_image(image: Element, objective_power: float | None) -> Series:
    pixels = image.find("{*}Pixels")
    attributes = {} if pixels is None else pixels.attrib
    x_mpp = convert_to_micrometers(attributes.get("PhysicalSizeX"), attributes.get("PhysicalSizeXUnit", "um"))
    y_mpp = convert_to_micrometers(attributes.get("PhysicalSizeY"), attributes.get("PhysicalSizeYUnit", "um"))
    channels = image.findall("{*}Pixels/{*}Channel")
    return Series(
        size=Size(_parse_count(attributes.get("SizeX")), _parse_count(attributes.get("SizeY"))),
        name=image.get("Name", ""),
        mpp=parse_mpp(x_mpp, y_mpp),
        objective_power=objective_power,
        significant_bits=_parse_count(attributes.get("SignificantBits")) or None,
        channels=tuple((channel.get("Name", ""), _parse_color(channel.get("Color", ""))) for channel in channels),
        fluorescence_evidence=find_ome_fluorescence(channel.attrib for channel in channels),
    )


def _parse_count(text: str | None) -> int:
    """Return a positive integer, or 0 if `text` is missing or invalid."""
    return int(parse_positive_number(text) or 0)


def _parse_color(text: str) -> str:
    """Convert OME's signed 32-bit RGBA integer to RRGGBB, or to "" if `text` is not an integer."""
    try:
        rgba = int(text) % 2**32
    except ValueError:
        return ""
    return f"{rgba >> 8:06X}"


def get_axis_letters(multiscale: Metadata) -> str:
    """Return one letter per array dimension, such as "tczyx"."""
    return "".join(map(_get_axis_letter, _get_array_axes(multiscale)))


def get_level_spacings(multiscale: Metadata) -> tuple[Spacing | None, ...]:
    """Return each dataset's scale along x and y, in the units of its axes."""
    letters = get_axis_letters(multiscale)
    spacings: list[Spacing | None] = []
    for dataset in multiscale["datasets"]:
        scale = _compose_scales(dataset.get("coordinateTransformations") or [], len(letters))
        x_spacing = parse_positive_number(scale[letters.index("x")])
        y_spacing = parse_positive_number(scale[letters.index("y")])
        spacings.append((x_spacing, y_spacing) if x_spacing and y_spacing else None)
    return tuple(spacings)


def get_multiscale_mpp(multiscale: Metadata) -> Mpp | None:
    """Return level 0's pixel size in micrometers, or None if the metadata does not give a plausible one."""
    axes = _get_array_axes(multiscale)
    level0_transforms = multiscale["datasets"][0].get("coordinateTransformations") or []
    shared_transforms = multiscale.get("coordinateTransformations") or []
    if "coordinateSystems" not in multiscale:
        return _compute_mpp([*shared_transforms, *level0_transforms], axes)
    # From 0.6 on, each shared transform leads to another coordinate system. That matters if the first has no units.
    mpp = _compute_mpp(level0_transforms, axes)
    intrinsic_name = _get_intrinsic_system(multiscale)["name"]
    for transform in shared_transforms:
        output_system = _find_system(multiscale, transform.get("output"))
        starts_at_intrinsic = _get_system_name(transform.get("input")) == intrinsic_name
        if mpp is None and starts_at_intrinsic and output_system and len(output_system["axes"]) == len(axes):
            mpp = _compute_mpp([*level0_transforms, transform], output_system["axes"])
    return mpp


def _compute_mpp(transforms: Iterable[Metadata], axes: list[Metadata]) -> Mpp | None:
    letters = "".join(map(_get_axis_letter, axes))
    if "x" not in letters or "y" not in letters:
        return None
    scale = _compose_scales(transforms, len(axes))
    x_index = letters.index("x")
    y_index = letters.index("y")
    x_mpp = convert_to_micrometers(scale[x_index], axes[x_index].get("unit"))
    y_mpp = convert_to_micrometers(scale[y_index], axes[y_index].get("unit"))
    return parse_mpp(x_mpp, y_mpp)


def _compose_scales(transforms: Iterable[Metadata], dimension_count: int) -> NDArray[np.float64]:
    """Return the scale per axis. It is NaN after any transform other than an inline scale or a translation."""
    scale = np.ones(dimension_count)
    for transform in transforms:
        if "scale" in transform:
            scale = scale * transform["scale"]
        elif transform.get("type") == "sequence":
            scale = scale * _compose_scales(transform["transformations"], dimension_count)
        elif transform.get("type") not in ("translation", "identity"):
            scale = scale * np.nan
    return scale


def _get_axis_letter(axis: Metadata) -> str:
    return "c" if axis.get("type") == "channel" else str(axis["name"][0].lower())


def _get_array_axes(multiscale: Metadata) -> list[Metadata]:
    if "coordinateSystems" in multiscale:
        return list(_get_intrinsic_system(multiscale)["axes"])
    # Version 0.3 lists only the names, and earlier versions always have five axes.
    return [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]


def _get_intrinsic_system(multiscale: Metadata) -> Metadata:
    """Return the coordinate system that the datasets' transforms lead to."""
    transform = multiscale["datasets"][0]["coordinateTransformations"][0]
    return _find_system(multiscale, transform.get("output")) or multiscale["coordinateSystems"][0]


def _find_system(multiscale: Metadata, reference: Metadata | str | None) -> Metadata | None:
    name = _get_system_name(reference)
    return next((system for system in multiscale["coordinateSystems"] if system["name"] == name), None)


def _get_system_name(reference: Metadata | str | None) -> str | None:
    """Return the name in a transform's `input` or `output`, which drafts of 0.6 wrote as a plain string."""
    return reference.get("name") if isinstance(reference, Mapping) else reference

"""The schema of a profile's JSON document."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from wsinorm.color.density import Float64Array
from wsinorm.color.hsi import HUE_BIN_COUNT
from wsinorm.methods.registry import MAX_GAIN, STAIN_AXIS, ParameterSpec

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_UnitElement = Annotated[float, Meta(ge=-1, le=1)]
_ChannelValue = Annotated[float, Meta(ge=0, le=255)]
_BackgroundValue = Annotated[float, Meta(ge=64, le=255)]
_BoundedInt = Annotated[int, Meta(ge=-(10**18), le=10**18)]
_BoundedFloat = Annotated[float, Meta(ge=-1e18, le=1e18)]


class Cluster(msgspec.Struct, frozen=True):
    """One cluster of the hue histogram."""

    name: str  # A stain's name, or "achromatic".
    hue_degrees: Annotated[float, Meta(ge=0, le=360)]
    kappa: Annotated[float, Meta(ge=0, le=1e18)]
    share: _Fraction  # The fraction of the histogram's mass.
    core: tuple[Annotated[float, Meta(ge=0, lt=HUE_BIN_COUNT)], ...]  # The bins of its lower approximation.


class StoredSettings(msgspec.Struct):
    """The `settings` object. Its values may be any JSON here, because FitSettings validates them."""

    stains: Any
    survey: Any
    compatible: Any


class StoredProfile(msgspec.Struct):
    """A profile document whose fields are each valid. They have not been checked against each other."""

    method: str
    settings: StoredSettings
    stain_names: tuple[str, ...]
    stains: list[tuple[_UnitElement, _UnitElement, _UnitElement]]
    white: tuple[_BackgroundValue, _BackgroundValue, _BackgroundValue]
    flags: tuple[str, ...]
    diagnostics: dict[str, _BoundedInt | _BoundedFloat]
    parameters: dict[str, Any]
    dab_gain: Annotated[float, Meta(ge=1 / MAX_GAIN, le=MAX_GAIN)]
    clusters: tuple[Cluster, ...]
    hue_histogram: list[_Fraction]
    palette: list[tuple[_ChannelValue, _ChannelValue, _ChannelValue]]
    icc: bool | None = None

    def __post_init__(self) -> None:
        bin_count = len(self.hue_histogram)
        if bin_count not in (0, HUE_BIN_COUNT):
            raise ValueError(f"`hue_histogram` must have 0 or {HUE_BIN_COUNT} bins, got {bin_count}")

    def parse_parameters(self, specs: Mapping[str, ParameterSpec]) -> dict[str, Float64Array]:
        """Return the `parameters` that `specs` names. Raise msgspec.ValidationError for a wrong shape or range."""
        fields = []
        for name, spec in specs.items():
            field_type: Any = Annotated[float, Meta(ge=spec.minimum, le=spec.maximum)]
            for axis_length in reversed(spec.shape):
                length = len(self.stains) if axis_length == STAIN_AXIS else axis_length
                field_type = tuple[(field_type,) * length]  # type: ignore[misc]
            fields.append((name, field_type))
        parameters = msgspec.convert(self.parameters, msgspec.defstruct("Parameters", fields))
        return {name: np.array(getattr(parameters, name)) for name in specs}

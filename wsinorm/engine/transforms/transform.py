"""The base class of per-slide operations. Normalizing, separating, classifying and networks differ only in it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm.color.pixels import Pixels
from wsinorm.engine.auto_stains import AutoFitSettings, FitRequest
from wsinorm.executors.base import Executor
from wsinorm.io.readers.slide import Slide
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.writers.layout import RGB, PixelFormat
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import FitSettings
from wsinorm.sampling.tissue_mask import TissueMasks


@dataclass(frozen=True, kw_only=True)
class Transform(ABC):
    """Maps a slide's pixels to an output's. It is pickled with every task, so it must stay small."""

    #: The name of its tasks on the dashboard, and the "task" in output metadata.
    name: ClassVar[str] = "normalize"
    #: The default output format for a plain image. None keeps the image's own.
    image_format: ClassVar[str | None] = None

    #: How a slide is fitted. None if the transform needs no Profile.
    fit_settings: FitSettings | None = None
    #: The slide's Profile. If it is None, each slide is fitted and gets a copy of the transform with its own.
    source: Profile | None = None
    #: The Profile that slides are normalized to, if any.
    reference: Profile | None = None
    #: The output's channels, data type and fill value.
    pixel_format: PixelFormat = RGB
    #: The radius in pixels of the neighborhood that an output pixel may depend on.
    halo: int = 0
    #: The pixel size in micrometers that it works at. Inputs are resampled to it.
    mpp: float | None = None
    #: Whether it is valid only at its own pixel size. If either that or the input's is known, both must be.
    requires_mpp: bool = False

    @property
    def needs_fit(self) -> bool:
        """Whether a slide must be fitted before the transform can be applied."""
        return self.fit_settings is not None and self.source is None

    @property
    def is_identity(self) -> bool:
        """Whether it returns the source's pixels unchanged."""
        return False

    @property
    def recognizes_stains(self) -> bool:
        """Whether a slide's stain set is recognized. `with_source` then also selects the settings and the reference."""
        return False

    @property
    def rejects_other_stains(self) -> bool:
        """Whether a slide that is not H&E raises StainMismatchError, as it does by default."""
        return self.fit_settings is not None and self.fit_settings.stains is None and not self.recognizes_stains

    @property
    def fit_request(self) -> FitRequest:
        """What to fit a slide with. The transform must have `fit_settings`."""
        assert self.fit_settings is not None
        return AutoFitSettings.from_settings(self.fit_settings) if self.recognizes_stains else self.fit_settings

    @property
    def profile(self) -> Profile:
        """The source profile, which must have been set."""
        assert self.source is not None
        return self.source

    def with_stain_set(self, stain_set: str) -> Self:
        """Return the transform for a slide that is recognized as `stain_set`. By default there is only one."""
        return self

    def with_source(self, source: Profile) -> Self:
        """Return a copy with `source` set."""
        return replace(self, source=source)

    def with_single_use_source(self, source: Profile) -> Self:
        """Return a copy with a `source` that is used for one image only, so that nothing is cached for it."""
        return self.with_source(source)

    def with_slide_measurements(self, slide: Slide | SlideRef, masks: TissueMasks | None, executor: Executor) -> Self:
        """Return a copy with whatever it measures on `slide` apart from the Profile. A shared fit skips this."""
        return self

    def get_settings(self) -> dict[str, Any]:
        """Return, as JSON, whatever else determines the output's pixels. Other settings prevent resuming."""
        return {}

    def compute_diagnostics(self) -> dict[str, Any]:
        """Return, as JSON, the QC "flags" and any metrics that are known before the transform is applied."""
        return {"flags": list(self.source.flags)} if self.source else {}

    @abstractmethod
    def apply(self, pixels: Pixels, region: Region, out: NDArray[Any]) -> dict[str, int] | None:
        """Fill `out`, of shape (height, width, channels), for `region`. `pixels` cover the region and its halo.

        Return any counts that are to be summed over the slide. Several threads call this concurrently.
        """

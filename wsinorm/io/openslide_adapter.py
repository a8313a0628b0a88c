"""OpenSlide's interface, which other libraries expect, for any slide that wsinorm reads."""

from collections.abc import Mapping
from typing import Any, override

import openslide
from PIL import Image

from wsinorm._utils.geometry import Size
from wsinorm.color.pixels import Pixels
from wsinorm.errors import InputError, InvalidArgumentError, WsinormError
from wsinorm.io.readers.resample import read_scaled_region
from wsinorm.io.readers.slide import Slide
from wsinorm.io.slide_ref import SlideRef


class OpenSlideAdapter(openslide.AbstractSlide):
    """The slide that `ref` refers to, as an `openslide.AbstractSlide`."""

    def __init__(self, ref: SlideRef) -> None:
        super().__init__()
        self._ref = ref
        self._closed = False

    @property
    def _slide(self) -> Slide:
        if self._closed:
            raise InputError(f"{self._ref.path}: this slide has been closed.")
        return self._ref.open()

    @property
    def _filename(self) -> str:
        """The path. OpenSlide's own handles have this attribute, and MONAI reads it."""
        return self._ref.path

    @classmethod
    @override
    def detect_format(cls, filename: Any) -> str | None:
        try:
            return SlideRef.from_path(filename).open().info.format
        except WsinormError:
            return None

    @override
    def close(self) -> None:
        self._closed = True
        self._ref.evict_from_cache()

    @property
    @override
    def level_count(self) -> int:
        return len(self._slide.info.levels)

    @property
    @override
    def level_dimensions(self) -> tuple[tuple[int, int], ...]:
        return tuple((width, height) for width, height in self._slide.info.levels)

    @property
    @override
    def level_downsamples(self) -> tuple[float, ...]:
        info = self._slide.info
        return tuple(info.get_downsample(level) for level in range(len(info.levels)))

    @property
    @override
    def properties(self) -> Mapping[str, str]:
        """The geometry and the scale only, because a scanner's free text can identify a patient."""
        info = self._slide.info
        values: dict[str, object] = {"vendor": info.format, "level-count": len(info.levels)}
        if info.objective_power:
            values["objective-power"] = f"{info.objective_power:g}"
        if info.mpp:
            values.update(zip(("mpp-x", "mpp-y"), info.mpp, strict=True))
        if info.scanned:
            values.update(zip(("bounds-x", "bounds-y", "bounds-width", "bounds-height"), info.scanned, strict=True))
        for level, size in enumerate(info.levels):
            values[f"level[{level}].width"] = size.width
            values[f"level[{level}].height"] = size.height
            values[f"level[{level}].downsample"] = info.get_downsample(level)
        return {f"openslide.{name}": str(value) for name, value in values.items()}

    @property
    @override
    def associated_images(self) -> Mapping[str, Image.Image]:
        """An empty mapping, because labels and macro images can identify a patient."""
        return {}

    @override
    def get_best_level_for_downsample(self, downsample: float) -> int:
        levels = [level for level, factor in enumerate(self.level_downsamples) if factor <= downsample]
        return max(levels, default=0)

    @override
    def set_cache(self, cache: Any) -> None:
        """Ignore `cache`. Decoded tiles have their own cache."""

    @override
    def read_region(self, location: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        rgb = self._read_pixels(location, level, size).composite_over((255, 255, 255))
        return Image.fromarray(rgb).convert("RGBA")

    def _read_pixels(
        self, location: tuple[int, int], level: int, size: tuple[int, int], scale: tuple[float, float] | None = None
    ) -> Pixels:
        """Validate the arguments of `read_region`, and pass them to `read_scaled_region`."""
        if min(size) < 0 or not 0 <= level < self.level_count:
            raise InvalidArgumentError(
                f"{self._ref.path}: there is no region of size {tuple(size)} at level {level}. "
                f"Expected a non-negative size and a level from 0 to {self.level_count - 1}."
            )
        level0_origin = (int(location[0]), int(location[1]))
        return read_scaled_region(self._slide, level0_origin, int(level), Size(int(size[0]), int(size[1])), scale)

"""A MONAI slide reader that normalizes on read. Only this module imports MONAI."""

from collections.abc import Callable, Sequence

from monai.data.wsi_reader import OpenSlideWSIReader

from wsinorm import api
from wsinorm.engine.normalized_slide import NormalizedSlide
from wsinorm.io import storage


class Reader(OpenSlideWSIReader):
    """The `reader` for MONAI's slide datasets.

    `opener` is `wsinorm.open`, or a `functools.partial` of it. The other parameters are those of MONAI's readers.
    """

    def __init__(
        self,
        opener: Callable[[storage.PathOrUrl], NormalizedSlide] = api.open,
        level: int | None = None,
        mpp: float | tuple[float, float] | None = None,
        power: int | None = None,
    ) -> None:
        super().__init__(level=level, mpp=mpp, power=power)
        self._opener = opener

    def read(
        self, data: storage.PathOrUrl | Sequence[storage.PathOrUrl], **kwargs: object
    ) -> NormalizedSlide | list[NormalizedSlide]:
        """Open one slide, or a list of several. MONAI's signature requires `kwargs`, which is ignored."""
        slides = [self._opener(path) for path in storage.to_path_list(data)]
        return slides if len(slides) > 1 else slides[0]

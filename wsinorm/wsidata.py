"""An OME-Zarr reader for LazySlide's wsidata, which has none of its own. Importing this module registers it."""

from wsidata.reader import OpenSlideReader
from wsidata.reader._reader_registry import register

from wsinorm.io.openslide_adapter import OpenSlideAdapter
from wsinorm.io.slide_ref import SlideRef


@register(name="wsinorm")
class Reader(OpenSlideReader):
    """A wsidata reader that returns the stored pixels unchanged."""

    name = "wsinorm"
    # wsidata treats ".ome.zarr" as one extension.
    extensions = (".zarr", ".ome.zarr")

    def create_reader(self) -> None:
        """Open `self.file`."""
        self.set_reader(OpenSlideAdapter(SlideRef.from_path(self.file)))

"""A TIAToolbox reader for any slide that wsinorm reads. Only this module imports TIAToolbox."""

from pathlib import Path

from tiatoolbox.wsicore.wsireader import OpenSlideWSIReader, WSIReader

from wsinorm.engine.normalized_slide import NormalizedSlide
from wsinorm.io.openslide_adapter import OpenSlideAdapter
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.storage import PathOrUrl


class Reader(OpenSlideWSIReader):
    """A `WSIReader` for the result of `wsinorm.open`, or for a path, whose pixels it returns unchanged."""

    def __init__(self, slide: NormalizedSlide | PathOrUrl) -> None:
        if isinstance(slide, NormalizedSlide):
            self.openslide_wsi: OpenSlideAdapter = slide
        else:
            self.openslide_wsi = OpenSlideAdapter(SlideRef.from_path(slide))
        # OpenSlideWSIReader.__init__ would open the file with OpenSlide.
        WSIReader.__init__(self, self.openslide_wsi._filename)
        if isinstance(slide, NormalizedSlide):
            # TIAToolbox's engines reopen `input_path`. With the real path they would silently read unnormalized pixels.
            self.input_path = Path(f"{slide._filename} (normalized only in memory: give engines a written .svs)")

"""OME-TIFF output: a pyramidal TIFF with OME-XML as its description, and its reduced levels in SubIFDs."""

from collections.abc import Collection
from typing import override

import tifffile

from wsinorm.io.writers.ome_metadata import build_ome_xml
from wsinorm.io.writers.tiff import TiffSink


class OmeTiffSink(TiffSink):
    """Writes an OME-TIFF file."""

    @override
    def _write_pages(self, writer: tifffile.TiffWriter, file_names: Collection[str]) -> None:
        full_level, *reduced_levels = self.layout.level_sizes
        description = build_ome_xml(self.layout, in_tiff=True)
        self._write_level_page(writer, full_level, description, subifd_count=len(reduced_levels) or None)
        for level in reduced_levels:
            self._write_level_page(writer, level)

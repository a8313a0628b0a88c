"""Aperio SVS output: a pyramidal TIFF with Aperio's descriptions, and a thumbnail as its second page."""

from collections.abc import Collection, Iterator
from typing import override

import numpy as np
import simplejpeg
import tifffile
from PIL import Image

from wsinorm._utils.geometry import Size
from wsinorm.color.pixels import UInt8Array
from wsinorm.io.writers.tiff import TiffSink, open_tiff_header
from wsinorm.io.writers.tile_codecs import JpegCodec
from wsinorm.version import __version__

#: The bounding box of the thumbnails that scanners write.
MAX_THUMBNAIL_SIZE = Size(1024, 768)
THUMBNAIL_QUALITY = 89


class SvsSink(TiffSink):
    """Writes an SVS file."""

    @override
    def _write_pages(self, writer: tifffile.TiffWriter, file_names: Collection[str]) -> None:
        width, height = self.layout.size
        prefix = f"Aperio Image Library wsinorm {__version__}\r\n{width}x{height}"
        level_prefix = f"{prefix} [0,0 {width}x{height}] ({self.tile_size}x{self.tile_size})"
        codec = self._describe_codec()

        # Bio-Formats treats a page as the label unless it has a subfile type, and that is 0.
        self._write_level_page(writer, 0, f"{level_prefix} {codec}{self._format_properties()}", subfile_type=0)
        self._write_thumbnail_page(writer, self._render_thumbnail(file_names), prefix)
        for level, size in self.layout.levels[1:]:
            description = f"{level_prefix} -> {size.width}x{size.height} {codec}"
            self._write_level_page(writer, level, description, subfile_type=0)

    def _describe_codec(self) -> str:
        if self.encoding.quality:
            return f"JPEG/RGB Q={self.encoding.quality}"
        return "LZW/RGB" if self.encoding.lossless_codec == "lzw" else "Deflate/RGB"

    def _format_properties(self) -> str:
        """Return the objective power and the pixel size, of which SVS has only one for both axes."""
        mean_mpp = sum(self.layout.mpp) / 2 if self.layout.mpp else None
        properties = {"AppMag": self.layout.objective_power, "MPP": mean_mpp}
        return "".join(f"|{name} = {value:.10g}" for name, value in properties.items() if value)

    def _write_thumbnail_page(
        self, writer: tifffile.TiffWriter, thumbnail: UInt8Array, description_prefix: str
    ) -> None:
        """Write the (height, width, 3) `thumbnail` as one JPEG strip."""
        height, width, _ = thumbnail.shape
        codec = JpegCodec(THUMBNAIL_QUALITY)
        writer.write(
            iter(codec.encode(thumbnail, max(height, width))),
            shape=thumbnail.shape,
            dtype="uint8",
            rowsperstrip=height,
            description=f"{description_prefix} -> {width}x{height} - {self._format_properties()}",
            metadata=None,
            software=False,
            subfiletype=0,
            **codec.get_tiff_options(),
        )

    def _render_thumbnail(self, file_names: Collection[str]) -> UInt8Array:
        """Return a (height, width, 3) thumbnail, from the smallest level that is large enough.

        That level may still be very large, so each tile is reduced as it is decoded.
        """
        full_size = self.layout.size
        # Bio-Formats treats the smallest page as the thumbnail, so it must be smaller than every level.
        min_downsample = 1.25 * 2 ** self.layout.levels[-1].log2_downsample
        downsample = max(
            full_size.width / MAX_THUMBNAIL_SIZE.width, full_size.height / MAX_THUMBNAIL_SIZE.height, min_downsample
        )
        level = max(level for level in self.layout.level_sizes if 2**level <= 2 * downsample)
        level_size = self.layout.level_sizes[level]
        reduction = max((factor for factor in (2, 4, 8, 16) if factor * 2**level <= downsample), default=1)

        column_count = level_size.downsample(self.tile_size).width
        canvas = Image.new("RGB", level_size.downsample(reduction), "white")
        for index, tile in self._decode_staged_tiles(level, file_names):
            row, column = divmod(index, column_count)
            origin = (column * self.tile_size // reduction, row * self.tile_size // reduction)
            canvas.paste(Image.fromarray(tile).reduce(reduction), origin)

        width = max(round(full_size.width / downsample), 1)
        height = max(round(full_size.height / downsample), 1)
        return np.asarray(canvas.resize((width, height), Image.Resampling.LANCZOS))

    def _decode_staged_tiles(self, level: int, file_names: Collection[str]) -> Iterator[tuple[int, UInt8Array]]:
        """Yield the index in its page and the (size, size, 3) pixels of each nonempty tile of `level`."""
        for first_chunk in self._list_staged_files(level, file_names):
            for chunk, chunk_data in self._read_staged_chunks(first_chunk):
                tiles = self._unpack_tiles(chunk_data)
                for index, tile_data in zip(self._iter_tile_indices(chunk), tiles, strict=True):
                    if index is not None and tile_data:
                        yield index, self._codec.decode(tile_data, self.tile_size)

    @override
    def find_metadata_error(self) -> str | None:
        error = super().find_metadata_error()
        if error:
            return error
        try:
            with open_tiff_header(self.output_path) as tiff:
                page = tiff.pages[1]
                tiff.filehandle.seek(page.dataoffsets[0])
                simplejpeg.decode_jpeg(tiff.filehandle.read(page.databytecounts[0]), strict=True)
        except ValueError, IndexError:
            return "its thumbnail is damaged"
        return None

"""Block processing: one task reads a block, transforms, downsamples and encodes it, and passes it to the sink."""

from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any, cast

from numpy.typing import NDArray

from wsinorm.engine.prepare import OutputRenderer
from wsinorm.engine.progress import SlideProgress
from wsinorm.engine.staging import StagedOutput
from wsinorm.executors.base import Executor
from wsinorm.io.writers.downsample import downsample_2x
from wsinorm.io.writers.layout import BLOCK_LEVELS, Block, Chunk
from wsinorm.io.writers.sink import PyramidSink, Sink, compute_chunk_checksum

#: The (row, column) offsets of a chunk's four children in the next finer level.
QUADRANTS = ((0, 0), (0, 1), (1, 0), (1, 1))

type EncodedChunk = tuple[Chunk, bytes]


def write_blocks(renderer: OutputRenderer, staged: StagedOutput, executor: Executor, progress: SlideProgress) -> None:
    """Write the blocks that `staged` lacks, one stage after the other."""
    for stage in staged.list_missing_blocks():
        task_name = "pyramid" if stage[0].level else renderer.transform.name
        progress.enter_stage(task_name)
        is_resumed = staged.previous_metadata is not None
        for block, entry in executor.map_unordered(task_name, write_block, (renderer, staged.sink, is_resumed), stage):
            staged.record_block(block, entry)


def write_block(renderer: OutputRenderer, sink: Sink, is_resumed: bool, block: Block) -> dict[str, Any]:
    """Write one block, and return its entry for `OutputMetadata.blocks`."""
    builder = _BlockBuilder(renderer, sink, block)
    source_regions = [] if block.level else [sink.layout.get_scanned_region(block)]
    with renderer.prefetch(source_regions):
        byte_count = sink.write_block(block, builder.iter_encoded_chunks(), is_resumed)
    return {"checksum": f"{builder.checksum:016x}", "bytes": byte_count, "counts": dict(builder.counts)}


class _BlockBuilder:
    """Traverses a block's quadtree depth first, so that it needs one chunk buffer per level, which stays in cache."""

    def __init__(self, renderer: OutputRenderer, sink: Sink, block: Block) -> None:
        self.checksum = 0
        self.counts: Counter[str] = Counter()
        self._renderer = renderer
        self._block = block
        self._layout = sink.layout
        self._sink = cast(PyramidSink, sink)  # Only a pyramid has downsampled chunks to save and to paste.
        self._top_level = min(block.level + BLOCK_LEVELS, self._layout.level_count) - 1
        self._buffers = [sink.allocate_chunk() for _ in range(block.level, self._top_level + 1)]

    def iter_encoded_chunks(self) -> Iterator[EncodedChunk]:
        for chunk in self._layout.iter_level_chunks(self._block, self._top_level):
            pixels = yield from self._build_chunk(chunk)
            if self._top_level + 1 < self._layout.level_count:
                self._sink.save_downsampled_chunk(chunk, pixels)

    def _build_chunk(self, chunk: Chunk) -> Generator[EncodedChunk, None, NDArray[Any] | None]:
        """Yield `chunk` and its descendants, and return its (size, size, channels) pixels, or None if all are fill."""
        if not self._layout.is_chunk_in_bounds(chunk):
            return None
        region = self._layout.get_chunk_region(chunk)
        fill = self._layout.samples.fill
        pixels = self._buffers[chunk.level - self._block.level]
        if chunk.level == 0:
            self.counts.update(self._renderer.render(region, pixels[: region.height, : region.width]))
        else:
            yield from self._assemble_quadrants(chunk, pixels)
        pixels[region.height :] = fill
        pixels[:, region.width :] = fill

        # The sparse test rejects most chunks without a full pass.
        if (pixels[::64, ::64] == fill).all() and pixels.min() == fill == pixels.max():
            return None
        if self._layout.is_chunk_stored(chunk):
            data = self._sink.encode_chunk(chunk, pixels)
            if data:
                self.checksum ^= compute_chunk_checksum(chunk, data)
                yield chunk, data
        return pixels

    def _assemble_quadrants(self, chunk: Chunk, pixels: NDArray[Any]) -> Iterator[EncodedChunk]:
        """Fill `pixels` with the four downsampled children of `chunk`."""
        layout = self._layout
        half_size = layout.chunk_side // 2
        for row, column in QUADRANTS:
            child = Chunk(chunk.level - 1, 2 * chunk.row + row, 2 * chunk.column + column)
            top = row * half_size
            left = column * half_size
            if chunk.level == self._block.level:
                # The child belongs to a block of the previous stage, which has saved it downsampled.
                has_content = layout.is_chunk_in_bounds(child) and self._sink.paste_downsampled_chunk(
                    child, pixels, top, left
                )
            else:
                child_pixels = yield from self._build_chunk(child)
                has_content = child_pixels is not None
                if child_pixels is not None:
                    downsample_2x(child_pixels, layout.get_chunk_region(child), pixels, top, left)
            if not has_content:
                pixels[top : top + half_size, left : left + half_size] = layout.samples.fill

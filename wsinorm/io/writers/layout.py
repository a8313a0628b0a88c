"""The geometry of an output pyramid: its levels, their chunks, and the block that owns each chunk.

Throughout the writers, level n has a downsample factor of 2**n, whether or not the levels before it are stored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import lcm, log2
from typing import NamedTuple

import numpy as np

from wsinorm._utils.geometry import Region, Size
from wsinorm.io.readers.slide import MAX_SLIDE_LENGTH, check_size

MAX_LEVEL_COUNT = 10
#: The SVS output of a single-level source up to this width and height gets no other level, since viewers need none.
MAX_SINGLE_LEVEL_SIZE = 4096
DEFAULT_CHUNK_SIZE = 1024
MAX_CHUNK_SIZE = 4096
#: TIFF requires the width and height of a tile to be multiples of this, and so do chunks.
TILE_ALIGNMENT = 16
#: A block is 4 x 4 chunks of one level, with the 2 x 2 chunks and the single chunk that they downsample to.
BLOCK_LEVELS = 3
BLOCK_CHUNKS = 2 ** (BLOCK_LEVELS - 1)
_SUPPORTED_DTYPES = ("uint8", "uint16", "float32")


class Channel(NamedTuple):
    """The name and the display color of one channel."""

    name: str
    #: RRGGBB, in hexadecimal.
    color: str


@dataclass(frozen=True)
class PixelFormat:
    """The channels and the data type of an output. The field names are stored JSON keys."""

    channels: tuple[Channel, ...]
    dtype: str = "uint8"
    #: The value of pixels that were not scanned.
    fill: int = 255
    #: The value that viewers display at full brightness. The union keeps an int an int when metadata is loaded.
    top: int | float = 255


RGB = PixelFormat((Channel("Red", "FF0000"), Channel("Green", "00FF00"), Channel("Blue", "0000FF")))


class Chunk(NamedTuple):
    """The address of a square of pixels that is encoded as a unit. `row` and `column` count chunks."""

    level: int
    row: int
    column: int

    @property
    def block(self) -> Block:
        """The block that owns this chunk."""
        chunks_per_axis = get_chunks_per_axis(self.level)
        first_level = self.level - self.level % BLOCK_LEVELS
        return Block(first_level, self.row // chunks_per_axis, self.column // chunks_per_axis)


class Block(NamedTuple):
    """The address of the chunks that one task writes. `level` is the finest; `row` and `column` count blocks."""

    level: int
    row: int
    column: int

    @property
    def key(self) -> str:
        """The block's key in `OutputMetadata.blocks`."""
        return f"{self.level}/{self.row}/{self.column}"

    @property
    def last_chunk(self) -> Chunk:
        """The single chunk of the block's coarsest level."""
        return Chunk(self.level + BLOCK_LEVELS - 1, self.row, self.column)


class Level(NamedTuple):
    """A stored level of the output."""

    log2_downsample: int
    size: Size


def get_chunks_per_axis(level: int) -> int:
    """Return the number of chunks of `level` along each axis of a block."""
    return BLOCK_CHUNKS >> (level % BLOCK_LEVELS)


def choose_chunk_size(source_tile_size: int | None) -> int:
    """Return about 1024 px, and if possible a multiple of `source_tile_size`, so that no tile is decoded twice."""
    step = lcm(source_tile_size or 1, TILE_ALIGNMENT)
    if step > 2 * DEFAULT_CHUNK_SIZE:
        return DEFAULT_CHUNK_SIZE
    return max(round(DEFAULT_CHUNK_SIZE / step), 1) * step


def compute_pyramid_levels(size: Size, chunk_size: int, log2_step: int = 1) -> tuple[Level, ...]:
    """Return levels that shrink by a factor of 2**log2_step each, until one fits in a chunk.

    Sizes round down, since patch extraction tools truncate a level's downsample factor to an integer.
    """
    levels = [Level(0, size)]
    for level in range(log2_step, MAX_LEVEL_COUNT, log2_step):
        if max(levels[-1].size) <= chunk_size:
            break
        levels.append(Level(level, Size(max(size.width >> level, 1), max(size.height >> level, 1))))
    return tuple(levels)


def compute_svs_levels(source_sizes: Sequence[Size], chunk_size: int) -> tuple[Level, ...]:
    """Return the source's levels if their downsample factors are powers of 2, and otherwise levels in steps of 4."""
    full_size = source_sizes[0]
    levels = tuple(Level(round(log2(max(full_size) / max(size))), size) for size in source_sizes)
    are_powers_of_2 = all(_is_power_of_2_downsample(level, full_size) for level in levels)
    are_ordered = all(finer.log2_downsample < coarser.log2_downsample for finer, coarser in pairwise(levels))
    has_enough_levels = len(levels) > 1 or max(full_size) <= MAX_SINGLE_LEVEL_SIZE
    if are_powers_of_2 and are_ordered and has_enough_levels:
        return levels
    return compute_pyramid_levels(full_size, chunk_size, log2_step=2)


def _is_power_of_2_downsample(level: Level, full_size: Size) -> bool:
    """Return whether the level's size is exact, apart from the rounding in which scanners differ."""
    factor = 2**level.log2_downsample
    return all(
        -2 <= length - full_length / factor < 1 for length, full_length in zip(level.size, full_size, strict=True)
    )


@dataclass(frozen=True)
class Layout:
    """The levels, chunking, pixel format and scale of an output. The field names are stored JSON keys."""

    levels: tuple[Level, ...]
    #: The width and height of a chunk, in pixels.
    chunk_side: int
    samples: PixelFormat
    #: The scanned region of level 0. All pixels outside it have the fill value.
    bounds: Region
    #: The width and height of a level-0 pixel, in micrometers.
    mpp: tuple[float, float] | None = None
    objective_power: float | None = None

    def __post_init__(self) -> None:
        """Validate the fields, since stored metadata may hold any values."""
        exponents = [level.log2_downsample for level in self.levels]
        if exponents[:1] != [0] or exponents != sorted(set(exponents)) or exponents[-1] > log2(MAX_SLIDE_LENGTH):
            raise ValueError(f"levels must increase from 0 to at most {log2(MAX_SLIDE_LENGTH):g}, got {exponents}")
        check_size(self.size)
        if min(self.bounds) < 0 or self.bounds.intersect(self.size.region) != self.bounds:
            raise ValueError(f"bounds must lie within {self.size}, got {self.bounds}")
        for level, size in self.levels:
            extent = self.get_level_extent(level)
            if min(size) <= 0 or size.region.intersect(extent) != size.region:
                raise ValueError(f"level {level} must be nonempty and fit in {extent}, got {size}")
        if self.samples.dtype not in _SUPPORTED_DTYPES or not self.samples.channels:
            raise ValueError(f"samples must have channels and a dtype in {_SUPPORTED_DTYPES}, got {self.samples}")
        if not TILE_ALIGNMENT <= self.chunk_side <= MAX_CHUNK_SIZE or self.chunk_side % TILE_ALIGNMENT:
            raise ValueError(
                f"chunk_side must be a multiple of {TILE_ALIGNMENT} up to {MAX_CHUNK_SIZE}, got {self.chunk_side}"
            )

    @property
    def size(self) -> Size:
        """The size of level 0."""
        return self.levels[0].size

    @property
    def level_count(self) -> int:
        """The number of levels up to the coarsest, including those that are not stored."""
        return self.levels[-1].log2_downsample + 1

    @cached_property
    def level_sizes(self) -> dict[int, Size]:
        """The size of each stored level, by level."""
        return dict(self.levels)

    def get_level_extent(self, level: int) -> Region:
        """Return the region of `level` that covers level 0. The stored size may omit its last row and column."""
        return self.size.downsample(2**level).region

    def get_chunk_region(self, chunk: Chunk) -> Region:
        """Return the region of `chunk` in pixels of its level, without padding."""
        chunk_size = self.chunk_side
        padded_region = Region(chunk.column * chunk_size, chunk.row * chunk_size, chunk_size, chunk_size)
        return padded_region.intersect(self.get_level_extent(chunk.level))

    def is_chunk_stored(self, chunk: Chunk) -> bool:
        """Return whether `chunk` lies within a stored level."""
        width, height = self.level_sizes.get(chunk.level, (0, 0))
        return chunk.column * self.chunk_side < width and chunk.row * self.chunk_side < height

    def is_chunk_in_bounds(self, chunk: Chunk) -> bool:
        """Return whether `chunk` overlaps the scanned bounds."""
        level0_size = self.chunk_side << chunk.level
        level0_region = Region(chunk.column * level0_size, chunk.row * level0_size, level0_size, level0_size)
        return level0_region.intersect(self.bounds).area > 0

    def get_scanned_region(self, block: Block) -> Region:
        """Return the part of the scanned bounds that `block` covers, in level-0 pixels."""
        level0_size = self._get_level0_block_size(block.level)
        level0_region = Region(block.column * level0_size, block.row * level0_size, level0_size, level0_size)
        return level0_region.intersect(self.bounds)

    def get_stages(self) -> list[list[Block]]:
        """Return the blocks that overlap the scanned bounds, by stage. Each stage is built from the previous one."""
        blocks_by_stage = []
        for level in range(0, self.level_count, BLOCK_LEVELS):
            level0_size = self._get_level0_block_size(level)
            cells = self.bounds.iter_tiles(level0_size)
            blocks_by_stage.append([Block(level, cell.y // level0_size, cell.x // level0_size) for cell in cells])
        return blocks_by_stage

    def iter_level_chunks(self, block: Block, level: int) -> Iterator[Chunk]:
        """Yield the chunks of `level` in `block`, in row-major order, whether or not they are stored."""
        chunks_per_axis = get_chunks_per_axis(level)
        for row in range(chunks_per_axis):
            for column in range(chunks_per_axis):
                yield Chunk(level, block.row * chunks_per_axis + row, block.column * chunks_per_axis + column)

    def iter_stored_chunks(self, block: Block) -> Iterator[Chunk]:
        """Yield the stored chunks that `block` owns, from the finest level to the coarsest."""
        for level in range(block.level, block.level + BLOCK_LEVELS):
            for chunk in self.iter_level_chunks(block, level):
                if self.is_chunk_stored(chunk):
                    yield chunk

    def get_child_blocks(self, block: Block) -> list[Block]:
        """Return the blocks of the previous stage from whose last chunks `block` is built."""
        if block.level == 0:
            return []
        child_level = block.level - BLOCK_LEVELS
        children_per_axis = 2 * BLOCK_CHUNKS
        candidates = (
            Block(child_level, block.row * children_per_axis + row, block.column * children_per_axis + column)
            for row, column in np.ndindex(children_per_axis, children_per_axis)
        )
        return [child for child in candidates if self.get_scanned_region(child).area]

    def _get_level0_block_size(self, level: int) -> int:
        """Return the width and height, in level-0 pixels, of a block that starts at `level`."""
        return (self.chunk_side * BLOCK_CHUNKS) << level

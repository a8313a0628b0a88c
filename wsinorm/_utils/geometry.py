"""Sizes and rectangles, in pixels."""

from collections.abc import Iterator
from typing import NamedTuple


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide integers, rounding up."""
    return -(-dividend // divisor)


class Size(NamedTuple):
    """The width and height of an image."""

    width: int
    height: int

    @property
    def area(self) -> int:
        """The number of pixels."""
        return self.width * self.height

    @property
    def region(self) -> Region:
        """The region of this size at (0, 0)."""
        return Region(0, 0, self.width, self.height)

    def downsample(self, factor: int) -> Size:
        """Return the size divided by `factor`, rounded up."""
        return Size(ceil_div(self.width, factor), ceil_div(self.height, factor))


class Region(NamedTuple):
    """A rectangle whose top-left pixel is (x, y)."""

    x: int
    y: int
    width: int
    height: int

    @property
    def right(self) -> int:
        """The exclusive upper bound of x."""
        return self.x + self.width

    @property
    def bottom(self) -> int:
        """The exclusive upper bound of y."""
        return self.y + self.height

    @property
    def area(self) -> int:
        """The number of pixels."""
        return self.width * self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices of this region in an array whose first pixel is (0, 0)."""
        return slice(self.y, self.bottom), slice(self.x, self.right)

    def get_slices_within(self, outer: Region) -> tuple[slice, slice]:
        """Return the row and column slices of this region in an array that covers `outer`."""
        return Region(self.x - outer.x, self.y - outer.y, self.width, self.height).slices

    def pad(self, margin: int) -> Region:
        """Return the region with each edge moved outward by `margin`, which may be negative."""
        return Region(self.x - margin, self.y - margin, self.width + 2 * margin, self.height + 2 * margin)

    def align_to_grid(self, step: int) -> Region:
        """Return the smallest enclosing region whose corner coordinates are multiples of `step`."""
        x = self.x // step * step
        y = self.y // step * step
        width = ceil_div(self.right - x, step) * step
        height = ceil_div(self.bottom - y, step) * step
        return Region(x, y, width, height)

    def intersect(self, other: Region) -> Region:
        """Return the intersection with `other`. Its area is 0 if they are disjoint."""
        x = max(self.x, other.x)
        y = max(self.y, other.y)
        width = max(min(self.right, other.right) - x, 0)
        height = max(min(self.bottom, other.bottom) - y, 0)
        return Region(x, y, width, height)

    def iter_tiles(self, width: int, height: int | None = None) -> Iterator[Region]:
        """Yield, in row-major order, the unclipped tiles that intersect this region on a grid with origin (0, 0).

        `height` defaults to `width`.
        """
        height = height or width
        for y in range(self.y // height * height, self.bottom, height):
            for x in range(self.x // width * width, self.right, width):
                yield Region(x, y, width, height)

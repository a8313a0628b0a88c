"""Synthetic stained sections, whose stain vectors, densities and nuclei are known.

The built-in references of most methods are fits of phantoms, so any change to the random draws or the arithmetic
changes output pixels.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from wsinorm.color.density import Float64Array, normalize_rows
from wsinorm.color.pixels import UInt8Array
from wsinorm.color.stains import STAIN_SETS

#: Stain vectors as a typical scanner records them, which are less saturated than the published vectors.
SCANNED_STAIN_VECTORS = {"hematoxylin": (0.62, 0.72, 0.31), "eosin": (0.17, 0.90, 0.40), "dab": (0.30, 0.55, 0.78)}
SCANNED_STAIN_VECTORS["pas"] = (0.25, 0.92, 0.30)
DEFAULT_BACKGROUND = (244.0, 243.0, 245.0)
#: Grid spacings, in pixels.
GLAND_SPACING = 210
NUCLEUS_SPACING = 23
#: The standard deviation of the difference of two uniform random bytes.
_BYTE_DIFFERENCE_DEVIATION = 104.5


class Phantom(NamedTuple):
    """An image, which is `background * exp(-densities @ stains)` plus noise, and its ground truth."""

    image: UInt8Array  # (height, width, 3)
    densities: NDArray[np.float32]  # (height, width, k)
    nuclei: NDArray[np.bool_]  # (height, width)
    epithelium: NDArray[np.bool_]  # (height, width): whole glands, including their lumens.
    stains: Float64Array  # (k, 3), unit rows
    background: Float64Array  # (3,), RGB from 0 to 255


def draw_phantom(
    size: int | tuple[int, int] = (1024, 768),
    stains: str | ArrayLike = "he",
    background: ArrayLike = DEFAULT_BACKGROUND,
    strength: ArrayLike = 1.0,
    seed: int = 0,
    *,
    noise: float = 1.0,
    margin: float = 0.12,
    overlap: float = 0.0,
) -> Phantom:
    """Draw glands, stroma and nuclei at about 0.5 um per pixel.

    Parameters
    ----------
    size
        (width, height) in pixels, or one number for a square.
    stains
        A key of STAIN_SETS, or 2 or 3 optical-density vectors. The first stains nuclei, the second cytoplasm and
        fibers, and a third some of the glands.
    background
        The background color, as RGB from 0 to 255.
    strength
        A factor on all densities, or one for each stain.
    seed
        Determines the anatomy, which the stains, colors and noise do not affect.
    noise
        The standard deviation of the camera noise, in 8-bit values.
    margin
        The approximate width of the background on each edge, as a fraction of the image.
    overlap
        At 0, some pixels contain a single stain. At 1, as in a real section, nuclei overlap cytoplasm and no pixel
        is pure.
    """
    width, height = (size, size) if isinstance(size, int) else size
    if isinstance(stains, str):
        stains = [SCANNED_STAIN_VECTORS[name] for name in STAIN_SETS[stains]]
    vectors = normalize_rows(stains)

    canvas = _Canvas(width, height, seed, margin)
    canvas.draw_glands()
    canvas.draw_stromal_nuclei()
    densities = canvas.compute_densities(len(vectors), overlap) * np.asarray(strength, np.float32)
    intensity = np.exp(densities @ -vectors.astype(np.float32)) * np.asarray(background, np.float32)

    # The difference of two uniform bytes is close enough to a normal variate, and much faster to draw.
    random_bytes = np.frombuffer(canvas.rng.bytes(2 * intensity.size), np.uint8).reshape(2, *intensity.shape)
    differences = random_bytes[0].astype(np.float32) - random_bytes[1]
    intensity += differences * np.float32(noise / _BYTE_DIFFERENCE_DEVIATION)
    return Phantom(
        image=np.rint(intensity.clip(0, 255)).astype(np.uint8),
        densities=densities,
        nuclei=canvas.nucleus * canvas.section > 0.5,
        epithelium=canvas.gland * canvas.section > 0.5,
        stains=vectors,
        background=np.array(background, np.float64),
    )


def _clip_to_unit(values: ArrayLike) -> NDArray[np.float32]:
    return np.clip(values, 0, 1)


def _create_window(center: float, radius: float, size: int) -> slice:
    """Return the slice within `radius` of `center`, clipped to an axis of length `size`."""
    start = min(max(int(center - radius), 0), size)
    stop = min(max(int(center + radius), 0), size)
    return slice(start, stop)


class _Canvas:
    """Soft masks (height, width), from 0 to 1, of each anatomical structure. Lengths are in pixels."""

    def __init__(self, width: int, height: int, seed: int, margin: float) -> None:
        self.width = width
        self.height = height
        self.rng = np.random.RandomState(seed)  # Unlike Generator's, its stream is the same in every NumPy version.
        self.gland = np.zeros((height, width), np.float32)
        self.lumen = np.zeros_like(self.gland)
        self.positive_gland = np.zeros_like(self.gland)  # The glands that a third stain labels.
        self.nucleus = np.zeros_like(self.gland)
        self.chromatin = np.zeros_like(self.gland)
        self.distortion = self.generate_texture(45)
        self.section = self.create_section_mask(margin)

    def create_section_mask(self, margin: float) -> NDArray[np.float32]:
        """Return the outline of the section, which is a distorted superellipse."""
        # Drawn even without a margin, so that `margin` does not change the later draws.
        outline_noise = self.generate_texture(max(self.width, self.height) / 6)
        if not margin:
            return np.ones((self.height, self.width), np.float32)
        x = np.linspace(-1, 1, self.width, dtype=np.float32)
        y = np.linspace(-1, 1, self.height, dtype=np.float32)[:, None]
        radius = np.sqrt(np.sqrt((x * x) ** 2 + (y * y) ** 2)) + 0.3 * margin * outline_noise
        edge_distance = (1 - 1.3 * margin - radius) * min(self.width, self.height) / 4 + self.distortion
        return _clip_to_unit(edge_distance)

    def generate_texture(self, feature_size: float) -> NDArray[np.float32]:
        """Return smooth noise (height, width) with a standard deviation of about 1."""
        coarse_shape = (int(self.height / feature_size) + 3, int(self.width / feature_size) + 3)
        coarse = Image.fromarray(self.rng.standard_normal(coarse_shape).astype(np.float32))
        box = (1, 1, 1 + self.width / feature_size, 1 + self.height / feature_size)
        upsampled = coarse.resize((self.width, self.height), Image.Resampling.BICUBIC, box)
        return np.asarray(upsampled) * np.float32(1.2)

    def compute_ellipse(
        self, x: float, y: float, semi_major: float, semi_minor: float, angle: float
    ) -> tuple[tuple[slice, slice], NDArray[np.float32]]:
        """Return a window around an ellipse, and the normalized radius within it, which is 1 on the outline."""
        window_radius = 1.3 * semi_major + 2
        rows = _create_window(y, window_radius, self.height)
        columns = _create_window(x, window_radius, self.width)
        dx = np.arange(columns.start - x, columns.stop - x - 0.5, dtype=np.float32)
        dy = np.arange(rows.start - y, rows.stop - y - 0.5, dtype=np.float32)[:, None]
        cos = float(np.cos(angle))
        sin = float(np.sin(angle))
        major_coordinate = dx * (cos / semi_major) + dy * (sin / semi_major)
        minor_coordinate = dy * (cos / semi_minor) - dx * (sin / semi_minor)
        return (rows, columns), np.hypot(major_coordinate, minor_coordinate)

    def sample_grid(self, spacing: int, jitter: float) -> list[list[float]]:
        """Return the points (x, y) of a grid, each displaced by up to `jitter` times `spacing`."""
        grid = np.mgrid[spacing // 2 : self.width : spacing, spacing // 2 : self.height : spacing].reshape(2, -1).T
        return (grid + self.rng.uniform(-jitter, jitter, grid.shape) * spacing).tolist()

    def draw_glands(self) -> None:
        """Draw elliptical glands, each with a lumen and a ring of nuclei. The first is always drawn, and positive."""
        for index, (x, y) in enumerate(self.sample_grid(GLAND_SPACING, 0.16)):
            semi_major, aspect, angle, variate = self.rng.uniform((58, 0.65, 0, 0), (88, 0.95, np.pi, 1)).tolist()
            if index > 0 and variate < 0.3:
                continue
            semi_minor = semi_major * aspect
            window, radius = self.compute_ellipse(x, y, semi_major, semi_minor, angle)
            coverage = _clip_to_unit((1 - radius) * semi_minor / 2 + 0.5)
            self.gland[window] = np.maximum(self.gland[window], coverage)
            self.lumen[window] += _clip_to_unit((0.4 - radius + 0.06 * self.distortion[window]) * semi_minor / 3)
            if index == 0 or variate > 0.6:
                self.positive_gland[window] = np.maximum(self.positive_gland[window], coverage)
            self.draw_gland_nuclei(x, y, semi_major, semi_minor, angle)

    def draw_gland_nuclei(self, x: float, y: float, semi_major: float, semi_minor: float, angle: float) -> None:
        """Draw radially oriented nuclei just inside a gland's outline."""
        count = int((semi_major + semi_minor) / 4.6)
        phases = (np.arange(count) + self.rng.uniform(-0.2, 0.2, count)) * 2 * np.pi / count
        for phase in phases:
            inset = self.rng.uniform(10, 16)
            offset = complex((semi_major - inset) * np.cos(phase), (semi_minor - inset) * np.sin(phase))
            rotated = offset * np.exp(1j * angle)
            self.draw_nucleus(x + float(rotated.real), y + float(rotated.imag), 8.5, 5.0, phase + angle, 1.0)

    def draw_stromal_nuclei(self) -> None:
        """Draw clusters of lymphocytes, and spindle cells throughout the stroma."""
        lymphocyte_density = self.generate_texture(170)
        orientation = self.generate_texture(260)
        for x, y in self.sample_grid(NUCLEUS_SPACING, 0.4):
            pixel = (min(int(y), self.height - 1), min(int(x), self.width - 1))
            variate = self.rng.uniform()
            if self.gland[pixel] > 0:
                continue
            if variate < 0.15 + 0.45 * lymphocyte_density[pixel]:
                self.draw_nucleus(x, y, 6.8, 6.0, 20 * variate, 1.25)
            elif variate > 0.62:
                self.draw_nucleus(x, y, 10.0, 3.8, orientation[pixel] + 2 * variate, 0.95)

    def draw_nucleus(
        self, x: float, y: float, semi_major: float, semi_minor: float, angle: float, darkness: float
    ) -> None:
        """Draw one nucleus, with random factors on its size and its darkness."""
        size_factor, darkness_factor = self.rng.uniform((0.85, 0.75), (1.15, 1.25)).tolist()
        window, radius = self.compute_ellipse(x, y, semi_major * size_factor, semi_minor * size_factor, angle)
        coverage = _clip_to_unit((1 - radius) * (semi_minor / 2) + 0.5)
        chromatin = coverage * (0.85 + 0.25 * radius) * darkness * darkness_factor
        self.nucleus[window] = np.maximum(self.nucleus[window], coverage)
        self.chromatin[window] = np.maximum(self.chromatin[window], chromatin)

    def compute_densities(self, stain_count: int, overlap: float) -> NDArray[np.float32]:
        """Return each stain's optical density, as (height, width, stain_count)."""
        fine = self.generate_texture(2.5)
        coarse = self.generate_texture(9)
        fibers = np.sin(self.generate_texture(120) * 11 + self.distortion * 1.5 + coarse * 0.55)
        stroma = (1 - self.gland) * (1 - self.nucleus)
        cytoplasm = self.gland * (1 - _clip_to_unit(self.lumen)) * (1 - self.nucleus)
        collagen = np.maximum(0.55 + 0.17 * fibers + 0.09 * coarse + 0.07 * fine + 0.07 * self.distortion, 0)
        nonspecific = np.maximum(0.09 - 0.1 * self.distortion + 0.04 * coarse, 0)

        nuclear = 1.65 * self.chromatin * (1 + 0.15 * fine) + cytoplasm * (0.4 + 0.06 * fine) + stroma * nonspecific
        cytoplasmic = stroma * collagen + cytoplasm * (0.42 + 0.07 * coarse)
        layers = [
            nuclear + overlap * (0.3 * cytoplasmic - 0.45 * self.chromatin),
            cytoplasmic + overlap * (self.nucleus * (0.4 + 0.05 * coarse) - 0.2 * cytoplasmic),
        ]
        if stain_count == 3:
            negative = 1 - self.positive_gland * cytoplasm
            layers = [layer * negative for layer in layers]
            layers.append((1 - negative) * (0.9 + 0.12 * coarse + 0.08 * fine))
        layers = [np.maximum(layer, 0) * self.section for layer in layers]
        return np.stack(layers, -1).astype(np.float32, copy=False)

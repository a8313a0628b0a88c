"""A bank of general-purpose patch features, after Wndchrm (Shamir et al. 2008).

Intensity and texture statistics are computed on three planes and on three transforms of each. Edge, object, Gabor,
Zernike and Radon features are computed on the planes only. Model files refer to features by column index, so the
order must not change.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy import fft, special

from wsinorm._utils.jit import kernel
from wsinorm.classify.feature_kernels import GRAY_LEVEL_COUNT
from wsinorm.classify.features import STAIN_PLANES, compute_haralick_statistics
from wsinorm.classify.patches import PATCH_RADIUS, PATCH_SIZE
from wsinorm.classify.slic import compute_density_planes
from wsinorm.classify.tile import Float32Array
from wsinorm.color.pixels import UInt8Array

_HISTOGRAM_BIN_COUNTS = (3, 5, 7, 9)
#: The least common multiple of `_HISTOGRAM_BIN_COUNTS`, so that one histogram yields all of them.
_FINE_BIN_COUNT = 315
_FFT_SIZE = 32
_RADON_ANGLES_DEGREES = (0, 45, 90, 135)
#: Each pixel's coordinates relative to the patch center.
_Y, _X = np.indices((PATCH_SIZE, PATCH_SIZE)) - PATCH_RADIUS


def compute_feature_bank(patches: UInt8Array) -> Float32Array:
    """Convert patches (n, PATCH_SIZE, PATCH_SIZE, 3) to features (n, bank_size)."""
    planes = compute_density_planes(patches)
    columns: list[Float32Array] = []
    for plane_name in STAIN_PLANES:
        columns.extend(_compute_plane_features(planes[plane_name]))
    return np.column_stack(columns).astype(np.float32)


def _compute_plane_features(planes: Float32Array) -> Iterator[Float32Array]:
    """Yield blocks of features, (n,) or (n, k), for one plane of each patch (n, PATCH_SIZE, PATCH_SIZE)."""
    patch_count = len(planes)
    centered = planes - planes.mean(axis=(1, 2), keepdims=True)
    spectrum = np.abs(fft.rfft2(centered, (_FFT_SIZE, _FFT_SIZE)))
    chebyshev_coefficients = _get_chebyshev_transform() @ planes @ _get_chebyshev_transform().T
    for images in (planes, np.log1p(spectrum), _compute_haar_details(planes), chebyshev_coefficients):
        yield from _compute_statistics(images)
    yield from _compute_edge_features(planes)
    yield _compute_object_features(centered)

    power = (spectrum**2).reshape(patch_count, -1)
    yield np.sqrt(power @ _get_gabor_gains())

    flattened = centered.reshape(patch_count, -1)
    real_moments, imaginary_moments = np.split(flattened @ _get_zernike_basis(), 2, axis=1)
    yield np.hypot(real_moments, imaginary_moments)

    projections = (flattened @ _get_radon_basis()).reshape(patch_count, len(_RADON_ANGLES_DEGREES), -1)
    # Sorted, because tissue has no canonical orientation.
    yield np.sort(projections.std(axis=2), axis=1)


def _compute_statistics(images: Float32Array) -> Iterator[Float32Array]:
    """Yield the range, moments, multiscale histograms and Haralick statistics of images (n, height, width)."""
    moments, histograms, matrices = _accumulate_statistics(np.ascontiguousarray(images, np.float32))
    yield moments
    for bin_count in _HISTOGRAM_BIN_COUNTS:
        yield histograms.reshape(len(images), bin_count, -1).sum(axis=2)
    for _, values in compute_haralick_statistics(matrices.T):
        yield values


def _compute_haar_details(planes: Float32Array) -> Float32Array:
    """Return the three detail bands of a one-level Haar transform, stacked vertically."""
    top_left = planes[:, :-1:2, :-1:2]
    top_right = planes[:, :-1:2, 1::2]
    bottom_left = planes[:, 1::2, :-1:2]
    bottom_right = planes[:, 1::2, 1::2]
    horizontal = top_left + top_right - bottom_left - bottom_right
    vertical = top_left - top_right + bottom_left - bottom_right
    diagonal = top_left - top_right - bottom_left + bottom_right
    return np.concatenate([horizontal, vertical, diagonal], axis=1)


def _compute_edge_features(planes: Float32Array) -> Iterator[Float32Array]:
    """Yield the statistics of the gradient magnitude, and the coherence of the structure tensor."""
    dx = planes[:, 1:-1, 2:] - planes[:, 1:-1, :-2]
    dy = planes[:, 2:, 1:-1] - planes[:, :-2, 1:-1]
    yield from _compute_statistics(np.sqrt(dx * dx + dy * dy))
    mean_xx = (dx * dx).mean(axis=(1, 2))
    mean_yy = (dy * dy).mean(axis=(1, 2))
    mean_xy = (dx * dy).mean(axis=(1, 2))
    yield np.hypot(mean_xx - mean_yy, 2 * mean_xy) / (mean_xx + mean_yy + 1e-9)


def _compute_object_features(centered: Float32Array) -> Float32Array:
    """Return the area, perimeter and Euler number (n, 3) of the pixels above each patch's mean."""
    foreground = centered > 0
    horizontal_pairs = foreground[:, :, 1:] & foreground[:, :, :-1]
    vertical_pairs = foreground[:, 1:] & foreground[:, :-1]
    squares = horizontal_pairs[:, 1:] & horizontal_pairs[:, :-1]
    area = np.count_nonzero(foreground, axis=(1, 2))
    pair_count = np.count_nonzero(horizontal_pairs, axis=(1, 2)) + np.count_nonzero(vertical_pairs, axis=(1, 2))
    perimeter = 4 * area - 2 * pair_count
    euler_number = area - pair_count + np.count_nonzero(squares, axis=(1, 2))
    return np.stack([area, perimeter, euler_number], axis=1)


@cache
def _get_chebyshev_transform() -> Float32Array:
    """Return the matrix (12, PATCH_SIZE) that fits Chebyshev polynomials up to degree 11."""
    vandermonde = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, PATCH_SIZE), 11)
    return np.linalg.pinv(vandermonde).astype(np.float32)


@cache
def _get_gabor_gains() -> Float32Array:
    """Return the power gains (frequencies, 7) of Gabor filters at seven wavelengths, over all orientations."""
    frequencies = np.hypot(fft.fftfreq(_FFT_SIZE)[:, None], fft.rfftfreq(_FFT_SIZE)).reshape(-1, 1)
    centers = 1 / np.geomspace(2.5, 24, 7)
    return np.exp(-(((frequencies - centers) / (0.3 * centers)) ** 2)).astype(np.float32)


@cache
def _get_zernike_basis() -> Float32Array:
    """Return the real and then the imaginary parts (pixels, 2 * moments) of the polynomials up to order 8."""
    radius = np.hypot(_X, _Y).ravel() / PATCH_RADIUS
    angle = np.arctan2(_Y, _X).ravel()
    unit_disk = np.where(radius <= 1, 1.0, 0.0)
    polynomials = []
    for order in range(9):
        for repetition in range(order % 2, order + 1, 2):
            jacobi = special.eval_jacobi((order - repetition) // 2, repetition, 0, 1 - 2 * radius**2)
            polynomials.append(unit_disk * radius**repetition * jacobi * np.exp(1j * repetition * angle))
    return np.concatenate([np.real(polynomials), np.imag(polynomials)]).T.astype(np.float32)


@cache
def _get_radon_basis() -> Float32Array:
    """Return the indicator functions (pixels, 4 * 11) of 11 strips, each 3 pixels wide, at each angle."""
    strips = []
    for angle in np.radians(_RADON_ANGLES_DEGREES):
        strip_indices = np.rint((_X * np.cos(angle) + _Y * np.sin(angle)) / 3).ravel()
        strips += [strip_indices == index for index in range(-5, 6)]
    return np.column_stack(strips).astype(np.float32)


@kernel
def _accumulate_statistics(images: Float32Array) -> tuple[Float32Array, Float32Array, Float32Array]:
    """Return the moments, the histogram and the co-occurrence matrix of each image (n, height, width).

    The moments (n, 6) are the minimum, maximum, mean, standard deviation, skewness and kurtosis. The histograms
    (n, _FINE_BIN_COUNT) and the matrices (n, GRAY_LEVEL_COUNT ** 2) span each image's own range.
    """
    image_count, height, width = images.shape
    moments = np.zeros((image_count, 6), np.float32)
    histograms = np.zeros((image_count, _FINE_BIN_COUNT), np.float32)
    matrices = np.zeros((image_count, GRAY_LEVEL_COUNT * GRAY_LEVEL_COUNT), np.float32)
    levels = np.empty((height, width), np.int64)
    pixel_weight = 1 / (height * width)
    pair_weight = 0.25 / ((height - 1) * (width - 1))
    for index in range(image_count):
        image = images[index]
        minimum = image.min()
        maximum = image.max()
        mean = image.mean()
        scale = 1 / (np.float64(maximum - minimum) * 1.0001 + 1e-6)
        square_sum = cube_sum = fourth_power_sum = 0.0
        for y in range(height):
            for x in range(width):
                residual = image[y, x] - mean
                square_sum += residual**2
                cube_sum += residual**3
                fourth_power_sum += residual**4
                normalized = (image[y, x] - minimum) * scale
                histograms[index, int(normalized * _FINE_BIN_COUNT)] += pixel_weight
                level = int(normalized * GRAY_LEVEL_COUNT)
                levels[y, x] = level
                if x > 0 and y > 0:
                    for neighbor_level in (levels[y - 1, x], levels[y, x - 1]):
                        matrices[index, level * GRAY_LEVEL_COUNT + neighbor_level] += pair_weight
                        matrices[index, neighbor_level * GRAY_LEVEL_COUNT + level] += pair_weight
        std = np.sqrt(square_sum * pixel_weight + 1e-8)
        moments[index, 0] = minimum
        moments[index, 1] = maximum
        moments[index, 2] = mean
        moments[index, 3] = std
        moments[index, 4] = cube_sum * pixel_weight / std**3
        moments[index, 5] = fourth_power_sum * pixel_weight / std**4
    return moments, histograms, matrices

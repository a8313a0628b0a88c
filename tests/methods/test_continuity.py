"""A small change in stain strength, exposure or the amount of background makes a small change in the output."""

from itertools import pairwise

import numpy as np
import pytest
from helpers.colors import compute_delta_e, load_rgb

import wsinorm
from wsinorm.color.density import compute_unmixing_matrix, rgb_to_density
from wsinorm.methods.phantom import draw_phantom

#: In CIE76, a just-noticeable difference.
MAX_STEP = 2.3
WHITE = np.array([243.0, 242.0, 244.0])
STEP_COUNT = 40


def draw_section(seed):
    """Return a phantom without background, whose stains and overlap depend on `seed`."""
    rng = np.random.default_rng(seed)
    stains = np.abs(draw_phantom(8).stains + rng.normal(0, 0.04, (2, 3)))
    return draw_phantom(224, stains, WHITE, rng.uniform(0.7, 1.2, 2), seed, margin=0, overlap=rng.random())


def scale_stains(image, stains, gains):
    """Multiply the concentrations of `stains` (2, 3) in a uint8 `image` by `gains` (2,)."""
    density = rgb_to_density(image, WHITE)
    change = (density @ compute_unmixing_matrix(stains)).clip(0) * (np.asarray(gains) - 1) @ stains
    return np.rint(WHITE * np.exp(-density - change)).clip(0, 255).astype(np.uint8)


def measure_largest_step(images, window=np.s_[::3, ::3]):
    """Return the largest mean CIE76 between consecutive results, beyond that between their inputs, within `window`."""
    results = [wsinorm.normalize(image, source=wsinorm.fit(image, stains="he"))[window] for image in images]
    output_steps = [compute_delta_e(*pair).mean() for pair in pairwise(results)]
    input_steps = [compute_delta_e(first[window], second[window]).mean() for first, second in pairwise(images)]
    return max(np.subtract(output_steps, input_steps))


FADED = pytest.mark.xfail(strict=True, reason="at a fifth of its strength, the white point changes by 3 in one step")


@pytest.mark.parametrize(
    ("seed", "stain_weights"),
    [(0, (1, 0)), (1, (1, 0)), (0, (0, 1)), (1, (0, 1)), (0, (1, 1)), pytest.param(1, (1, 1), marks=FADED)],
)
def test_output_is_continuous_in_stain_strength(seed, stain_weights):
    phantom = draw_section(seed)
    # A single stain fades to a fiftieth. With both, the section would become blank.
    gains = np.geomspace(0.15 if all(stain_weights) else 0.02, 1.8, STEP_COUNT + 20)
    images = [scale_stains(phantom.image, phantom.stains, gain ** np.array(stain_weights)) for gain in gains]
    assert measure_largest_step(images) < MAX_STEP


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("background_width", [0, 60])
def test_output_is_continuous_in_exposure(seed, background_width):
    image = add_background(draw_section(seed).image, background_width)
    exposures = np.geomspace(0.55, 1.08, STEP_COUNT)
    assert measure_largest_step([np.rint(image * gain).clip(0, 255).astype(np.uint8) for gain in exposures]) < MAX_STEP


def add_background(image, width, color=WHITE):
    """Append `width` columns of background with camera noise to `image`."""
    noise = np.random.default_rng(0).normal(0, 1, (width, len(image), 3)).swapaxes(0, 1)
    return np.hstack([image, np.rint(color + noise).astype(np.uint8)])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("illumination", [(1, 1, 1), (0.95, 0.93, 0.86)], ids=["neutral", "yellow"])
def test_output_is_continuous_in_amount_of_background(seed, illumination):
    section = np.rint(draw_section(seed).image * np.array(illumination)).astype(np.uint8)
    widths = [*range(24), *np.geomspace(24, 900, 16).astype(int)]
    images = [add_background(section, width, WHITE * illumination) for width in widths]
    assert measure_largest_step(images, np.s_[::3, :224:3]) < MAX_STEP


@pytest.mark.slow
def test_real_section_is_continuous_in_eosin_strength(data):
    image = load_rgb(data / "labs/images/TCGA-A7-A13E-01Z-00-DX1.jpg")[:400, :400]
    stains = wsinorm.fit(image).stains
    images = [scale_stains(image, stains, (1, gain)) for gain in np.geomspace(0.02, 1.8, STEP_COUNT + 20)]
    assert measure_largest_step(images) < MAX_STEP

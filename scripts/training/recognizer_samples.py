"""The stain classifier's training samples: crops of atlas fields, restained and rescanned, and synthetic images.

A sample is measured by the code that measures a user's image, including its estimate of the background. A mosaic of
small crops stands for a larger image, of one field or of a whole slide, and is given that image's evidence.
"""

import zlib
from typing import NamedTuple

import numpy as np
import recognizer_scans as scans
import recognizer_stains as stains
from PIL import Image

from wsinorm.color.density import rgb_to_density
from wsinorm.methods.phantom import draw_phantom
from wsinorm.methods.recognition.classifier import StainClass
from wsinorm.methods.recognition.features import EVIDENCE_INDEX, compute_evidence, compute_summary
from wsinorm.sampling.regions import SAMPLED_AREA, sample_evenly
from wsinorm.sampling.statistics import SamplingConfig, compute_image_statistics

STORED_POINT_COUNT = 384
MOSAIC_CELL_SIZE = 80
#: The label of an image that is no evidence for any stain, such as noise or a gray copy.
UNKNOWN_LABEL = len(StainClass)
CLASS_BY_ATLAS_STAIN = {"he": StainClass.HE, "dab": StainClass.HDAB, "pas": StainClass.PAS}
#: The probability of each way to render a sample, by the class of the real slide.
RENDERINGS = {
    StainClass.HE: {
        "real": 0.07, "shifted": 0.1, "he": 0.24, "he recipe": 0.05, "hdab recipe": 0.1, "pas recipe": 0.08,
        "other recipe": 0.24, "bgr": 0.07, "fluorescent": 0.04, "gray": 0.01,
    },
    StainClass.HDAB: {"real": 0.35, "shifted": 0.25, "dab": 0.3, "red chromogen": 0.1},
    StainClass.PAS: {"real": 0.5, "shifted": 0.5},
    StainClass.OTHER: {"real": 0.5, "shifted": 0.5},
}  # fmt: skip
#: The probability of each class of phantom. With H&E alone, their synthetic texture would be evidence for it.
PHANTOM_CLASSES = {
    StainClass.HE: 0.58,
    StainClass.HDAB: 0.2,
    StainClass.OTHER: 0.08,
    StainClass.BGR: 0.07,
    StainClass.DARK_FIELD: 0.07,
}
_CONFIG = SamplingConfig(alphas=(), mask_ink=False, mask_artifacts=False, recognition_area=SAMPLED_AREA)


class Samples(NamedTuple):
    """The measurements of m images. Without the leading axis, those of one."""

    vectors: np.ndarray  # (m, STORED_POINT_COUNT, DESCRIPTOR_LENGTH)
    white: np.ndarray  # (m, 3)
    summary: np.ndarray  # (m, SUMMARY_LENGTH)
    label: np.ndarray  # (m,): a StainClass or UNKNOWN_LABEL.
    is_real: np.ndarray  # (m,): whether the colors are unchanged.


def stack_samples(samples):
    """Return one Samples from a list of single samples, in which None stands for an image without points."""
    return Samples(*map(np.array, zip(*filter(None, samples), strict=True)))


def measure_image(rgb, label, represented_area=None, is_real=False):
    """Return the sample of `rgb` (height, width, 3), or None if it has no points."""
    statistics, masks = compute_image_statistics(np.ascontiguousarray(rgb), _CONFIG)
    vectors = statistics.unmasked_descriptors.vectors
    if len(vectors) == 0:
        return None
    summary = compute_summary(statistics, masks)
    if represented_area:
        summary[EVIDENCE_INDEX] = compute_evidence(represented_area * masks.stained_area / masks.size.area)
    return Samples(sample_evenly(vectors, STORED_POINT_COUNT), masks.background, summary, int(label), is_real)


def compute_density_planes(rgb, white):
    """Return the optical density (3, height, width) of `rgb` (height, width, 3)."""
    planes = np.maximum(rgb.transpose(2, 0, 1), 1, dtype=np.float32, order="C")
    return np.log(white.astype(np.float32)[:, None, None] / planes)


def compute_tissue_fraction(rgb, white):
    """Return the fraction of `rgb` that is both colored and textured. Ink is smooth, and dirt is gray."""
    red, green, blue = compute_density_planes(rgb[::2, ::2], white)
    is_colored = np.abs(green - red) + np.abs(green - blue) > 0.06 + 0.15 * green
    is_textured = np.abs(green - stains.blur_map(green, 3)) > 0.03 + 0.04 * green
    return float(np.mean(is_colored & is_textured))


class SlideSource:
    """The fields of one real slide, and its two stains."""

    def __init__(self, paths, stain_class):
        self.stain_class = stain_class
        self.fields = [Image.open(path).convert("RGB") for path in paths]
        arrays = [np.asarray(field) for field in self.fields]
        previews = [rgb[::16, ::16].reshape(-1, 3) for rgb in arrays]
        self.white = np.quantile(np.concatenate(previews), 0.98, axis=0).clip(225)
        fractions = np.array([compute_tissue_fraction(rgb, self.white) for rgb in arrays])
        self.field_weights = np.minimum(fractions, 0.02) + 1e-6
        self.field_weights /= self.field_weights.sum()
        self.blank_indices = np.flatnonzero(fractions < 2e-4) if stain_class != StainClass.HDAB else []
        tissue = np.concatenate([previews[index] for index in np.flatnonzero(fractions >= np.median(fractions))])
        self.basis = stains.estimate_basis(rgb_to_density(tissue, self.white), stain_class == StainClass.HDAB)

    def draw_field(self, rng):
        """Return a random field that has tissue."""
        return self.fields[rng.choice(len(self.fields), p=self.field_weights)]

    def draw_image(self, rng):
        """Return a random patch or mosaic (height, width, 3), and the area that a mosaic represents."""
        zoom = 1 if rng.random() < 0.6 else stains.draw_log_uniform(rng, 0.5, 1.8)
        field = self.draw_field(rng)
        layout = rng.choice(["patch", "field", "slide"], p=(0.5, 0.2, 0.3))
        if layout == "patch":
            return crop_randomly(rng, field, int(stains.draw_log_uniform(rng, 56, 300)), zoom), None
        cell_count = 3 if layout == "field" else 4
        cells = []
        for _ in range(cell_count**2):
            cells.append(
                crop_randomly(rng, self.draw_field(rng) if layout == "slide" else field, MOSAIC_CELL_SIZE, zoom)
            )
        if layout == "slide" and rng.random() < 0.8:
            cells[0] = np.full_like(cells[0], self.white)
        rows = [np.hstack(cells[start : start + cell_count]) for start in range(0, len(cells), cell_count)]
        exponent = rng.uniform(16.5, 21.5) if layout == "field" else rng.uniform(20, 28)
        return np.vstack(rows), 2**exponent


def crop_randomly(rng, field, size, zoom):
    """Return a square of `size` pixels from the PIL image `field`, magnified by about `zoom`."""
    source_size = min(round(size / zoom), *field.size)
    left, top = rng.integers(np.array(field.size) - source_size + 1).tolist()
    crop = field.crop((left, top, left + source_size, top + source_size))
    return np.asarray(crop.resize((size, size), Image.Resampling.BILINEAR))


def create_stain(rng, rendering, source):
    """Return the function from concentrations to densities, and the label, for a key of RENDERINGS."""
    match rendering:
        case "shifted" | "gray":
            return stains.create_shifted_stain(rng, source.basis), source.stain_class
        case "he":
            return stains.create_he_stain(rng, source.basis), StainClass.HE
        case "bgr":
            return create_stain(rng, rng.choice(["he", "shifted", "shifted"]), source)[0], StainClass.BGR
        case "dab":
            return stains.create_chromogen_stain(rng, source.basis, "dab", 0.2), StainClass.HDAB
        case "red chromogen":
            return stains.create_chromogen_stain(rng, source.basis, "red", 0.8), StainClass.OTHER
        case "fluorescent":
            return stains.create_fluorescent_stain(rng), StainClass.DARK_FIELD
    other_recipes = []
    for name, recipe in stains.OTHER_RECIPES.items():
        other_recipes += [recipe] * stains.OTHER_RECIPE_WEIGHTS.get(name, 1)
    recipes, label = {
        "he recipe": (stains.HE_RECIPES, StainClass.HE),
        "hdab recipe": (stains.HDAB_RECIPES, StainClass.HDAB),
        "pas recipe": (stains.PAS_RECIPES, StainClass.PAS),
        "other recipe": (other_recipes, StainClass.OTHER),
    }[rendering]
    return stains.create_recipe_stain(rng, recipes[rng.integers(len(recipes))]), label


def render_image(rng, rgb, rendering, source):
    """Return `rgb` (height, width, 3) after the change that a key of RENDERINGS names, and its label."""
    if rendering == "real":
        return rgb, source.stain_class
    density = compute_density_planes(rgb, source.white)
    render, label = create_stain(rng, rendering, source)
    density = render(stains.apply_matrix(np.linalg.inv(source.basis).T, density))
    if label == StainClass.DARK_FIELD:
        if rng.random() < 0.4:
            density *= stains.draw_blobs(rng, density.shape[1:], 48, rng.uniform(0, 1))
        offset = rng.choice([0, stains.draw_log_uniform(rng, 1, 45)]).item()
        return scans.digitize_image(rng, offset + 255 * density), label
    if rng.random() < 0.35:
        density = scans.add_artifact(rng, density, label == StainClass.HE)
    # Refusing H&E is the worse error, so its colors vary more than those of the stains that border on it.
    variation = 1 if label in (StainClass.HE, StainClass.BGR) else 0.6
    scanned = scans.scan_density(rng, density, variation)
    if rendering == "gray":
        return np.array(Image.fromarray(scanned).convert("L").convert("RGB")), UNKNOWN_LABEL
    return (scanned[..., ::-1] if label == StainClass.BGR else scanned), label


def create_slide_samples(paths, stain_class, count, seed):
    """Return about `count` Samples from the fields at `paths`, which are of one slide."""
    rng = np.random.default_rng([seed, zlib.crc32(f"{paths[0].parent.name}/{paths[0].name}".encode())])
    source = SlideSource(paths, stain_class)
    renderings = RENDERINGS[stain_class]
    samples = []
    for rendering in rng.choice(list(renderings), count, p=list(renderings.values())):
        rgb, area = source.draw_image(rng)
        if compute_tissue_fraction(rgb, source.white) < 0.001:
            continue
        samples.append(measure_image(*render_image(rng, rgb, rendering, source), area, rendering == "real"))
    for index in source.blank_indices[:8]:
        for size in (128, 224, 384):
            rgb = crop_randomly(rng, source.fields[index], size, rng.choice([0.5, 1]))
            samples.append(measure_image(rgb, StainClass.BLANK, draw_represented_area(rng), is_real=True))
    return stack_samples(samples)


def draw_represented_area(rng):
    """Return None for an image that stands for itself, or the area in pixels of a larger image."""
    return None if rng.random() < 0.6 else 2 ** rng.uniform(16, 26)


def draw_phantom_image(rng, size):
    """Return a phantom with random stains, strengths and artifacts, and its label."""
    label = rng.choice(list(PHANTOM_CLASSES), p=list(PHANTOM_CLASSES.values()))
    vectors = np.array([stains.draw_dye(rng, "hematoxylin"), stains.draw_dye(rng, "eosin")])
    strength = np.exp(rng.normal(-0.15, 0.45) + rng.normal(0, 0.3, 2))
    if label == StainClass.HDAB:
        vectors[1] = stains.draw_dye(rng, "dab")
        strength = np.array([stains.draw_log_uniform(rng, 0.25, 1.6), stains.draw_log_uniform(rng, 0.3, 2.8)])
    elif label == StainClass.OTHER:
        vectors[0] = stains.draw_dye(rng, rng.choice(["black", "carmine", "hematoxylin"]))
        vectors[1] = stains.draw_dye(rng, rng.choice(["light green", "alcian blue"]))
    elif label == StainClass.HE and rng.random() < 0.2:
        strength[rng.integers(2)] *= rng.choice([0, 0.1])
    elif label == StainClass.HE and rng.random() < 0.1:
        vectors += rng.uniform(0.5, 1) * (vectors.mean(0) - vectors)
    options = {"margin": rng.choice([0, 0.12, 0.12, 0.25]), "overlap": rng.choice([0, 0, rng.random()])}
    phantom = draw_phantom(size, vectors, strength=strength, seed=rng.integers(2**31), **options)
    concentrations = phantom.densities.transpose(2, 0, 1)
    if label == StainClass.DARK_FIELD:
        emission = stains.create_fluorescent_stain(rng)(np.ascontiguousarray(concentrations))
        return scans.digitize_image(rng, rng.uniform(0, 20) + 255 * emission), label
    density = stains.apply_matrix(phantom.stains.T, concentrations)
    if rng.random() < 0.25:
        density = scans.add_artifact(rng, density, label == StainClass.HE)
    rgb = scans.scan_density(rng, density, 0.3)
    return (rgb[..., ::-1] if label == StainClass.BGR else rgb), label


def create_synthetic_samples(count, seed):
    """Return about `count` Samples of phantoms, blank fields, emitting shapes and abstract images."""
    rng = np.random.default_rng(seed)
    samples = []
    for kind in rng.choice(["phantom", "blank", "emitting", "abstract"], count, p=(0.4, 0.45, 0.05, 0.1)):
        size = int(stains.draw_log_uniform(rng, 48, 360))
        shape = (size, size)
        if kind == "phantom":
            rgb, label = draw_phantom_image(rng, size)
        elif kind == "blank":
            rgb, label = scans.scan_density(rng, scans.draw_blank_field(rng, shape), 1), StainClass.BLANK
        elif kind == "emitting":
            blobs = stains.draw_blobs(rng, shape, rng.choice([6, 12, 24, 48]), rng.uniform(0.5, 1.5))
            color = rng.permutation([rng.uniform(120, 255), rng.uniform(0, 200), rng.uniform(0, 50)])
            intensity = rng.uniform(0, 35) + color[:, None, None] * np.minimum(blobs * rng.choice([1, 100]), 1)
            rgb, label = scans.digitize_image(rng, intensity), StainClass.DARK_FIELD
        else:
            rgb, label = scans.draw_abstract_image(rng, shape), UNKNOWN_LABEL
        samples.append(measure_image(rgb, label, draw_represented_area(rng)))
    return stack_samples(samples)

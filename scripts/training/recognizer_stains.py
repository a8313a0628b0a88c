"""Simulated stains: a real image is unmixed, and its structures are rendered with other dyes.

Images are optical densities (3, height, width) in natural logarithms, and maps are (height, width). Each `create_...`
function draws the parameters of one specimen, and returns a function from unmixed concentrations to densities.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from wsinorm.color.density import normalize_rows

NOISE_SIZE = 768
#: The optical densities of each dye. A specimen's dye is a random mixture of the variants.
DYES = {
    "hematoxylin": [(0.65, 0.70, 0.29), (0.50, 0.78, 0.37), (0.72, 0.66, 0.20), (0.46, 0.85, 0.25), (0.6, 0.68, 0.42)],
    "eosin": [(0.07, 0.99, 0.11), (0.17, 0.9, 0.4), (0.32, 0.86, 0.4), (0.1, 0.82, 0.56), (0.25, 0.8, 0.54)],
    "counterstain": [(0.65, 0.70, 0.29), (0.74, 0.62, 0.25), (0.68, 0.62, 0.39), (0.8, 0.57, 0.18), (0.62, 0.74, 0.26)],
    "dab": [(0.27, 0.57, 0.78), (0.42, 0.58, 0.70), (0.33, 0.62, 0.71), (0.47, 0.57, 0.67), (0.3, 0.52, 0.8)],
    "schiff": [(0.175, 0.972, 0.155), (0.36, 0.89, 0.27), (0.42, 0.86, 0.3), (0.28, 0.9, 0.3)],
    "aniline blue": [(0.85, 0.5, 0.13), (0.76, 0.58, 0.29), (0.88, 0.42, 0.2)],
    "light green": [(0.85, 0.3, 0.43), (0.75, 0.35, 0.56), (0.9, 0.33, 0.28)],
    "alcian blue": [(0.87, 0.46, 0.16), (0.93, 0.33, 0.12)],
    "azure": [(0.8, 0.58, 0.13), (0.72, 0.67, 0.17), (0.86, 0.48, 0.17)],
    "violet": [(0.55, 0.82, 0.13), (0.66, 0.74, 0.1), (0.5, 0.85, 0.17)],
    "red": [(0.1, 0.8, 0.6), (0.2, 0.85, 0.5), (0.15, 0.72, 0.68), (0.08, 0.9, 0.4)],
    "carmine": [(0.15, 0.88, 0.45), (0.25, 0.85, 0.46)],
    "orange": [(0.1, 0.62, 0.78), (0.13, 0.72, 0.68)],
    "yellow": [(0.08, 0.2, 0.97), (0.2, 0.36, 0.91), (0.28, 0.42, 0.86)],
    "gold": [(0.12, 0.35, 0.93), (0.22, 0.45, 0.87)],
    "black": [(0.58, 0.58, 0.58), (0.55, 0.6, 0.58), (0.52, 0.57, 0.63)],
    "gray": [(0.58, 0.58, 0.58), (0.53, 0.64, 0.55)],
    "indigo": [(0.66, 0.66, 0.36), (0.62, 0.68, 0.39), (0.75, 0.6, 0.28)],
}


class Layer(NamedTuple):
    """One dye on one structure. `dyes` and `structures` list alternatives, and the strength is log-uniform."""

    dyes: str
    structures: str
    min_strength: float
    max_strength: float


_NUCLEAR_COUNTERSTAIN = Layer("counterstain", "counterstained", 0.5, 2.2)
_TARGETS = "some nuclei,some nuclei,clustered nuclei,some cells,some cells,some membranes,granules,pools"
_HE = [Layer("hematoxylin", "counterstained", 0.8, 2.6), Layer("eosin", "tissue", 0.3, 1.4)]
#: H&E is rendered from the same structures as the other stains, so that a structure's synthetic shape is no evidence.
HE_RECIPES = [
    [*_HE, Layer("eosin", "some cells,pools,collagen,membranes,granules", 0.2, 1.2)],
    [*_HE, Layer("hematoxylin", "some cells,pools,granules", 0.2, 1.5)],
]
HDAB_RECIPES = [
    [_NUCLEAR_COUNTERSTAIN, Layer("dab", _TARGETS, 0.6, 3.5)],
    [_NUCLEAR_COUNTERSTAIN, Layer("dab", _TARGETS, 0.6, 3.5), Layer("dab", "tissue", 0.02, 0.3)],
    [_NUCLEAR_COUNTERSTAIN, Layer("dab", "cytoplasm,collagen,regions", 0.5, 2.5), Layer("dab", "tissue", 0.03, 0.3)],
    # A heavy counterstain also fills the cytoplasm.
    [Layer("counterstain", "all", 0.5, 1.8), Layer("dab", _TARGETS, 1, 3.5)],
    [Layer("counterstain", "all", 0.5, 1.8), Layer("dab", "some cells,some membranes,pools", 1, 3)],
]
_PAS = [Layer("counterstain", "counterstained", 0.6, 2), Layer("schiff", "membranes,collagen", 0.3, 1.5)]
#: Mucin and basement membranes; glycogen; and a section after diastase, which removes the glycogen.
PAS_RECIPES = [
    [*_PAS, Layer("schiff", "tissue", 0.08, 0.5), Layer("schiff", "some cells,granules,pools", 0.8, 2.5)],
    [*_PAS, Layer("schiff", "cytoplasm,regions,tissue", 0.7, 2.2)],
    [*_PAS, Layer("schiff", "tissue", 0.05, 0.35)],
]
_TRICHROME = [
    Layer("black,hematoxylin,carmine", "nuclei", 0.6, 2.2),
    Layer("red,carmine", "cytoplasm", 0.6, 2.2),
    Layer("aniline blue,light green", "collagen", 0.5, 2),
]
#: Bright-field stains without a stain set, by name.
OTHER_RECIPES = {
    "Masson trichrome": _TRICHROME,
    "Gomori trichrome": [*_TRICHROME, Layer("violet,aniline blue", "tissue", 0.05, 0.4)],
    "van Gieson or Sirius red": [
        Layer("black", "nuclei,some membranes", 0.2, 2),
        Layer("yellow", "cytoplasm", 0.3, 1.2),
        Layer("red,carmine", "collagen", 0.6, 2.2),
    ],
    "GMS": [Layer("light green", "all", 0.3, 1.4), Layer("black", "granules,some membranes,pools", 0.8, 4)],
    "Warthin-Starry": [
        Layer("gold,yellow", "all", 0.5, 2.2),
        Layer("dab", "nuclei,all", 0.1, 1.5),
        Layer("black", "granules", 1, 4),
    ],
    "reticulin": [Layer("gray,carmine", "all", 0.15, 0.6), Layer("black", "membranes", 1.2, 3.5)],
    "Giemsa": [
        Layer("azure", "nuclei", 0.8, 2.8),
        Layer("azure,aniline blue", "cytoplasm", 0.3, 1.3),
        Layer("eosin,violet,azure", "collagen", 0.1, 0.6),
    ],
    "toluidine blue": [Layer("azure,aniline blue", "all", 0.6, 2), Layer("violet", "granules,pools", 0.2, 2)],
    "crystal violet": [Layer("violet", "all", 0.5, 2.2), Layer("schiff,violet", "collagen,pools", 0.1, 1)],
    "Alcian blue": [
        Layer("carmine,schiff", "counterstained", 0.5, 1.6),
        Layer("alcian blue", "pools,collagen", 0.6, 2),
    ],
    "Prussian blue": [Layer("carmine", "counterstained", 0.5, 1.5), Layer("aniline blue", "granules", 1, 4)],
    "Congo red": [_NUCLEAR_COUNTERSTAIN, Layer("orange,red", "pools,some cells", 0.3, 1.3)],
    "mucicarmine": [
        Layer("black,hematoxylin", "counterstained", 0.4, 1.8),
        Layer("yellow", "tissue", 0.2, 1.2),
        Layer("carmine", "pools,some cells", 0.4, 2),
    ],
    "red chromogen": [_NUCLEAR_COUNTERSTAIN, Layer("red,carmine", _TARGETS, 1, 3.5)],
    "in situ hybridization": [
        Layer("carmine,light green", "counterstained", 0.3, 1.1),
        Layer("indigo", "some nuclei", 1.5, 4),
    ],
    "in situ hybridization of a tumor": [
        Layer("carmine", "all,counterstained", 0.25, 1),
        Layer("indigo", "clustered nuclei", 1.5, 4),
    ],
    "red chromogen on a tumor": [_NUCLEAR_COUNTERSTAIN, Layer("red,carmine", "regions,clustered nuclei", 0.8, 2.5)],
    "Papanicolaou": [
        Layer("hematoxylin", "nuclei", 0.8, 2),
        Layer("light green,alcian blue", "tissue", 0.3, 1),
        Layer("orange,red", "some cells", 0.3, 1.5),
    ],
    "Ziehl-Neelsen": [Layer("aniline blue,alcian blue", "all", 0.4, 1.6), Layer("carmine", "granules", 0.3, 2)],
}
#: The most common of those stains are drawn this many times as often as the others.
OTHER_RECIPE_WEIGHTS = {"Masson trichrome": 4, "Giemsa": 2}


def draw_log_uniform(rng, low, high):
    """Return a number whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_dye(rng, name):
    """Return a unit vector (3,) near the variants of DYES[name]."""
    variants = np.array(DYES[name])
    mixture = rng.dirichlet(np.full(len(variants), 0.4)) @ variants
    return normalize_rows(np.abs(mixture + rng.normal(0, 0.025, 3))).astype(np.float32)


@cache
def create_noise_image(feature_size):
    """Return smooth noise (NOISE_SIZE, NOISE_SIZE) with a standard deviation of 1."""
    coarse_size = NOISE_SIZE // feature_size + 2
    coarse = np.random.default_rng(feature_size).standard_normal((coarse_size, coarse_size), np.float32)
    noise = np.asarray(Image.fromarray(coarse).resize((NOISE_SIZE, NOISE_SIZE), Image.Resampling.BICUBIC))
    return noise / noise.std()


def draw_noise(rng, shape, feature_size):
    """Return a random window of smooth noise, whose features span `feature_size` pixels."""
    top, left = rng.integers(NOISE_SIZE - np.array(shape))
    return create_noise_image(int(feature_size))[top : top + shape[0], left : left + shape[1]]


def draw_blobs(rng, shape, feature_size, threshold):
    """Return a soft mask of where the noise exceeds `threshold`, in standard deviations."""
    return np.clip((draw_noise(rng, shape, feature_size) - threshold) * 4, 0, 1)


def blur_map(values, factor):
    """Return `values` downsampled by `factor` and upsampled again."""
    image = Image.fromarray(values)
    return np.asarray(image.reduce(factor).resize(image.size, Image.Resampling.BILINEAR))


def apply_matrix(matrix, planes):
    """Return `matrix` (m, k) times each pixel of `planes` (k, height, width)."""
    return np.tensordot(np.asarray(matrix, np.float32), planes, 1)


def estimate_basis(density, is_dab):
    """Return the rows (3, 3) of hematoxylin, eosin or DAB, and the residual, for a slide's densities (n, 3).

    The rows are scaled so that a dark nucleus, and well-stained stroma, have a concentration of 1.
    """
    stained = density[(density.sum(1) > 0.4) & (np.ptp(density, axis=1) > 0.08)]
    # Red density marks hematoxylin. Against DAB, so does the lack of blue density.
    scores = (stained[:, 0] - is_dab * stained[:, 2]) / stained.sum(1)
    low, middle, high = np.quantile(scores, (0.05, 0.25, 0.5 if is_dab and np.median(scores) > 0.1 else 0.95))
    hematoxylin = stained[scores > high].mean(0)
    second = stained[(scores > low) & (scores < middle)].mean(0)
    if is_dab:
        hematoxylin = hematoxylin if high > 0.1 else DYES["counterstain"][1]
        second = DYES["dab"][1]
    basis = normalize_rows([hematoxylin, second, np.cross(hematoxylin, second)])
    concentrations = stained @ np.linalg.inv(basis)
    second_scale = 1 if is_dab else np.quantile(concentrations[:, 1], 0.7)
    scales = np.array([np.quantile(concentrations[:, 0], 0.96), second_scale, 1])
    return basis * scales.clip(0.2)[:, None]


def create_structure_selector(rng):
    """Return a function that computes the map of a named structure from H&E concentrations."""
    nucleus_threshold = rng.uniform(0.25, 0.5)
    collagen_threshold = rng.uniform(0.1, 0.3)
    cytoplasm_uptake = draw_log_uniform(rng, 0.04, 0.3)
    sparsity = rng.uniform(-1, 2.2)
    cell_size = rng.choice([8, 12, 20])

    def select_structure(name, concentrations):
        hematoxylin, eosin = np.maximum(concentrations[:2], 0)
        shape = eosin.shape
        is_nuclear = np.clip((hematoxylin - nucleus_threshold) * 3, 0, 1)
        nuclei = hematoxylin * is_nuclear
        tissue = (eosin + 0.7 * (hematoxylin - nuclei)) * (1 - 0.7 * is_nuclear)
        match name:
            case "nuclei":
                return nuclei
            case "tissue":
                return tissue
            case "counterstained":
                return 0.6 * nuclei + 0.4 * hematoxylin + cytoplasm_uptake * tissue
            case "all":
                return 0.9 * hematoxylin + 0.6 * eosin
            case "collagen" | "cytoplasm":
                hematoxylin_fraction = blur_map(hematoxylin, 6) / (blur_map(hematoxylin + eosin, 6) + 0.05)
                is_cytoplasm = np.clip((hematoxylin_fraction - collagen_threshold) * 8 + 0.5, 0.03, 0.97)
                return tissue * (is_cytoplasm if name == "cytoplasm" else 1 - is_cytoplasm)
            case "membranes":
                return np.maximum(tissue - blur_map(tissue, 6), 0) * 4
            case "some membranes":
                return select_structure("membranes", concentrations) * draw_blobs(rng, shape, 48, sparsity - 0.5)
            case "some nuclei":
                return nuclei * draw_blobs(rng, shape, cell_size, sparsity)
            case "clustered nuclei":
                return nuclei * draw_blobs(rng, shape, 48, 0.5 * sparsity)
            case "some cells":
                return tissue * draw_blobs(rng, shape, 3 * cell_size, 0.7 * sparsity)
            case "regions":
                return tissue * draw_blobs(rng, shape, 96, -0.3)
            case "granules":
                return np.minimum(tissue, 1) * draw_blobs(rng, shape, 3, 1) * draw_blobs(rng, shape, 48, sparsity - 1)
            case "pools":
                coverage = np.minimum(3 * blur_map(tissue, 8), 1) * (1 - is_nuclear)
                return coverage * (0.5 + 0.3 * tissue) * draw_blobs(rng, shape, 2 * cell_size, 0.8 + 0.3 * sparsity)
        raise ValueError(f"unknown structure {name!r}")

    return select_structure


def create_recipe_stain(rng, recipe):
    """Stain the structures of an H&E image with the layers of `recipe`."""
    select_structure = create_structure_selector(rng)
    structures = [str(rng.choice(layer.structures.split(","))) for layer in recipe]
    dyes = []
    for layer in recipe:
        strength = draw_log_uniform(rng, layer.min_strength, layer.max_strength)
        dyes.append(strength * draw_dye(rng, rng.choice(layer.dyes.split(","))))

    def render(concentrations):
        maps = [select_structure(name, concentrations) for name in structures]
        return apply_matrix(np.transpose(dyes), np.array(maps, np.float32))

    return render


def create_shifted_stain(rng, basis):
    """Change the strength and the hue of an image's own two stains."""
    shifted = basis.copy()
    shifted[:2] += rng.normal(0, 0.04, (2, 3)) * np.linalg.norm(basis[:2], axis=1, keepdims=True)
    shifted[:2] = np.abs(shifted[:2]) * np.exp(rng.normal(-0.05, 0.3, (2, 1)))
    return lambda concentrations: apply_matrix(shifted.T, concentrations)


def create_he_stain(rng, basis):
    """Stain an H&E image as another lab might: from faded to overstained, and from nearly blue to nearly pink."""
    hematoxylin_strength = draw_log_uniform(rng, 0.6, 3.2)
    hematoxylin = draw_dye(rng, "hematoxylin") * hematoxylin_strength
    eosin_strength = draw_log_uniform(rng, max(0.15, 0.12 * hematoxylin_strength), 2)
    eosin = draw_dye(rng, "eosin") * eosin_strength
    # Cytoplasm takes up hematoxylin too, though not so much as to hide its eosin. Nuclei take up eosin.
    cytoplasm = eosin + hematoxylin * min(
        draw_log_uniform(rng, 0.02, 0.35), 1.5 * eosin_strength / hematoxylin_strength
    )
    nucleus = hematoxylin + eosin * rng.uniform(0, 0.5)
    matrix = np.array([nucleus, cytoplasm, basis[2] * rng.uniform(0.3, 1.4)]).T
    if rng.random() < 0.1:
        matrix *= rng.uniform(0.3, 0.7)
    # Saffron stains collagen yellow.
    saffron = create_recipe_stain(rng, [Layer("gold", "collagen", 0.1, 0.5)]) if rng.random() < 0.03 else None

    def render(concentrations):
        density = apply_matrix(matrix, concentrations)
        return density + saffron(concentrations) if saffron else density

    return render


def create_chromogen_stain(rng, basis, chromogen, min_strength):
    """Replace the DAB of an immunostain with the dye `chromogen`, and vary its counterstain."""
    counterstain = draw_dye(rng, "counterstain") * draw_log_uniform(rng, 0.5, 2)
    signal = draw_dye(rng, chromogen) * draw_log_uniform(rng, min_strength, 1.8)
    matrix = np.array([counterstain, signal, 0.5 * basis[2]]).T
    return lambda concentrations: apply_matrix(matrix, concentrations)


def create_fluorescent_stain(rng):
    """Return a function from H&E concentrations to emitted light (3, height, width), from 0 to about 1."""
    select_structure = create_structure_selector(rng)
    structures = ["nuclei", *rng.choice([*_TARGETS.split(","), "tissue", "collagen", "membranes"], rng.integers(4))]
    palette = np.array([(0, 0, 1), (0, 1, 0), (1, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 1, 1), (0.2, 0.4, 1)])
    colors = rng.choice(palette, len(structures)) + rng.uniform(0, 0.15, (len(structures), 3)) ** 2 * 7
    colors *= rng.uniform(0.3, 1, (len(structures), 1)) * draw_log_uniform(rng, 0.12, 1)

    def render(concentrations):
        maps = [select_structure(str(name), concentrations) for name in structures]
        return apply_matrix(colors.T, np.array(maps, np.float32))

    return render

"""The training set. A scene is one image, plus other views of its tissue that should normalize to the same colors.

A labeled image is uint8 (height, width, 4), whose last channel is a `labels.Label`. Probes are PROBE_COUNT uint8
colors on which the losses compare two mappings.
"""

import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from artifacts import add_random_artifact
from atlas import FIELD_COUNTS, TILE_SIZE, list_field_paths
from labels import Label, compute_density, label_fields
from laboratories import (
    ColorChange,
    Staining,
    draw_batch_change,
    draw_laboratory_change,
    simulate_optics,
)
from PIL import Image

from wsinorm.color.lab import rgb_to_lab
from wsinorm.methods.phantom import DEFAULT_BACKGROUND, draw_phantom
from wsinorm.methods.rfcc.artifact_classifier import FOREIGN_MATTER_CLASS, TISSUE_CLASS
from wsinorm.sampling.background import estimate_background
from wsinorm.sampling.descriptors import DESCRIPTOR_RADIUS, describe_points

POINT_COUNT = 768
MIN_POINT_COUNT = 30
PROBE_COUNT = 96
#: Sample points, as fractions of an image's height and width. Every prefix is evenly distributed. Views of one image
#: use the same points, so that the noise of sampling cancels in the losses.
CANDIDATE_POINTS = np.arange(1, 3073)[:, None] * [0.5698402910, 0.7548776662] % 1
#: For each slide, the number of scenes that are one field at each downsample, and a mosaic at each downsample.
FIELD_SCENE_COUNTS = {1: 8, 2: 4, 4: 2}
MOSAIC_SCENE_COUNTS = {1: 2, 2: 3, 4: 1}
PATCHES_PER_MOSAIC = 14
#: The fraction of the scenes that keep the colors of the atlas.
REAL_COLOR_FRACTION = 0.35
#: The class of a point that the artifact network's loss ignores.
UNKNOWN_CLASS = -1
#: The category of a scene's first view.
ORIGINAL = "original"
#: The label of the pixels whose median is each class color.
CLASS_LABELS = {"nuclei": Label.NUCLEUS, "non-nuclear": Label.NON_NUCLEAR, "blood": Label.BLOOD}


@dataclass
class View:
    """The inputs of one fit, and the colors on which it is evaluated."""

    #: What the view tests, which names its loss term.
    category: str
    #: (DESCRIPTOR_LENGTH, POINT_COUNT) uint16, of which the first `point_count` are valid.
    vectors: np.ndarray
    point_count: int
    pixels_per_point: float
    #: (POINT_COUNT,): each point's class for the artifact network.
    point_classes: np.ndarray
    background: np.ndarray
    background_fraction: float
    true_white: np.ndarray
    #: (PROBE_COUNT, 3): the probes as they appear in this view, and in the scene's first view.
    probes: np.ndarray
    original_probes: np.ndarray
    #: By key of CLASS_LABELS.
    class_colors: dict = field(default_factory=dict)


class Scene(NamedTuple):
    """The views of one image, starting with the original."""

    subset: str
    views: list


def read_image(path):
    """Return a uint8 array (height, width, 3)."""
    return np.array(Image.open(path).convert("RGB"))


def downsample_image(image, factor):
    """Return the means of the blocks of `factor` x `factor` pixels in `image` (height, width, 3)."""
    return np.array(Image.fromarray(image).reduce(factor))


def create_view(category, image, classes, true_white, probes, original_probes, class_colors=None):
    """Return the View of a uint8 `image`, or None if it has too little tissue. `classes` may have another size."""
    thumbnail = downsample_image(image, 4)
    background, background_fraction = estimate_background(thumbnail, np.ones(thumbnail.shape[:2], np.bool_))
    padding = [(DESCRIPTOR_RADIUS, DESCRIPTOR_RADIUS)] * 2
    scanned = np.pad(np.ones(image.shape[:2], np.uint8), padding)
    rows = np.pad(image, [*padding, (0, 0)]).reshape(len(scanned), -1)
    ys, xs = np.ascontiguousarray((CANDIDATE_POINTS * image.shape[:2]).T, np.int64)
    vectors, is_valid = describe_points(rows, scanned, ys, xs, background)
    valid_indices = np.flatnonzero(is_valid)
    if len(valid_indices) < MIN_POINT_COUNT:
        return None

    indices = np.resize(valid_indices, POINT_COUNT)
    point_count = min(len(valid_indices), POINT_COUNT)
    class_ys, class_xs = (CANDIDATE_POINTS[indices] * classes.shape).T.astype(int)
    return View(
        category=category,
        vectors=vectors[indices].T.copy(),
        point_count=point_count,
        pixels_per_point=image[..., 0].size * is_valid.mean() / point_count,
        point_classes=classes[class_ys, class_xs],
        background=np.array(background),
        background_fraction=background_fraction,
        true_white=true_white,
        probes=probes,
        original_probes=original_probes,
        class_colors=class_colors or {},
    )


def get_point_classes(labeled):
    """Return the artifact network's classes (height, width) for a labeled image."""
    class_by_label = np.full(len(Label), TISSUE_CLASS, np.int8)
    class_by_label[[Label.BLOOD, Label.UNKNOWN]] = FOREIGN_MATTER_CLASS, UNKNOWN_CLASS
    return class_by_label[labeled[..., 3]]


def sample_probes(pixels, rng):
    """Draw (PROBE_COUNT, 3) from `pixels` (..., 3), of which at most a few are background."""
    pixels = pixels.reshape(-1, pixels.shape[-1])
    candidates = pixels[rng.integers(len(pixels), size=2 * PROBE_COUNT), :3]
    priorities = rng.random(len(candidates)) + 0.7 * (candidates.min(1) > 225)
    return candidates[np.argsort(priorities)[:PROBE_COUNT]]


def compute_class_colors(labeled):
    """Return the median uint8 color of each class of CLASS_LABELS that a labeled image has enough of."""
    pixels = labeled[::3, ::3].reshape(-1, 4)
    colors = {}
    for name, label in CLASS_LABELS.items():
        members = pixels[pixels[:, 3] == label, :3]
        if len(members) > 150:
            colors[name] = np.median(members[:: len(members) // 3000 + 1], 0).astype(np.uint8)
    if "nuclei" not in colors:  # The nuclei are not labeled, so they are among the non-nuclear pixels.
        colors.pop("non-nuclear", None)
    return colors


def split_tiles(image, size):
    """Return the whole tiles (n, size, size, channels) of `image`."""
    row_count = len(image) // size
    cropped = image[: row_count * size, : row_count * size]
    return cropped.reshape(row_count, size, row_count, size, -1).swapaxes(1, 2).reshape(-1, size, size, image.shape[2])


def join_tiles(tiles):
    """Arrange a square number of `tiles` (n, size, size, channels) as one image."""
    return np.vstack([np.hstack(row) for row in np.split(tiles, round(len(tiles) ** 0.5))])


class SceneBuilder:
    """Adds views of a labeled image, which has the colors of `staining`, as one laboratory would produce it."""

    def __init__(self, labeled, staining, rng, real_color_fraction=REAL_COLOR_FRACTION):
        self.labeled = labeled
        self.staining = staining
        self.rng = rng
        self.real_image = np.ascontiguousarray(labeled[..., :3])
        self.classes = get_point_classes(labeled)
        self.real_class_colors = compute_class_colors(labeled)
        has_real_colors = rng.random() < real_color_fraction
        self.change = (
            ColorChange(np.ascontiguousarray, staining.white)
            if has_real_colors
            else draw_laboratory_change(staining, rng)
        )
        self.image = self.change.apply(self.real_image)
        self.class_colors = {name: self.change.apply(color) for name, color in self.real_class_colors.items()}
        self.views = []
        self._add_view(ORIGINAL, self.image, self.classes, self.image, self.class_colors)

    def _add_view(self, category, image, classes, probed_pixels, class_colors=None):
        probes = sample_probes(probed_pixels, self.rng)
        self.views.append(create_view(category, image, classes, self.change.white, probes, probes, class_colors))

    def add_batch_view(self):
        """Add the image as another staining run gives it."""
        change = draw_batch_change(self.change.white, self.rng)
        probes = sample_probes(self.image, self.rng)
        colors = {name: change.apply(color) for name, color in self.class_colors.items()}
        image = change.apply(self.image)
        self.views.append(create_view("batch", image, self.classes, change.white, change.apply(probes), probes, colors))

    def add_laboratory_view(self):
        """Add the image as another laboratory and scanner give it."""
        change = draw_laboratory_change(self.staining, self.rng)
        real_probes = sample_probes(self.real_image, self.rng)
        image = change.apply(self.real_image)
        if self.rng.random() < 0.5:
            image = simulate_optics(image, self.rng)
        colors = {name: change.apply(color) for name, color in self.real_class_colors.items()}
        probes = (change.apply(real_probes), self.change.apply(real_probes))
        self.views.append(create_view("laboratory", image, self.classes, change.white, *probes, colors))

    def add_downsampled_view(self, factor):
        """Add the image at a lower magnification."""
        self._add_view("scale", downsample_image(self.image, factor), self.classes, self.image, self.class_colors)

    def add_other_view(self, category, labeled):
        """Add another labeled image of the same slide."""
        image = self.change.apply(np.ascontiguousarray(labeled[..., :3]))
        colors = {}
        if category == "bloody":
            colors["blood"] = self.change.apply(compute_class_colors(labeled)["blood"])
        self._add_view(category, image, get_point_classes(labeled), image, colors)

    def add_composition_view(self):
        """Add the quarter of the image with the most nuclei, or with the fewest."""
        tiles = split_tiles(self.labeled, len(self.labeled) // 8)
        nuclear_areas = (tiles[:, ::4, ::4, 3] == Label.NUCLEUS).sum((1, 2))
        order = np.argsort(nuclear_areas * self.rng.choice([-1, 1]))
        self.add_other_view("composition", join_tiles(tiles[order[:16]]))

    def add_nucleus_free_view(self):
        """Add a mosaic of the image's parts without nuclei, if it has enough of them."""
        tiles = split_tiles(self.labeled, 48)
        labels = tiles[:, ::2, ::2, 3]
        is_free = (labels != Label.NUCLEUS).all((1, 2)) & ((labels == Label.NON_NUCLEAR).mean((1, 2)) > 0.7)
        if is_free.sum() >= 8:
            self.add_other_view("no nuclei", join_tiles(self.rng.choice(tiles[is_free], 64)))

    def add_artifact_views(self):
        """Add the image with a synthetic artifact, and a patch of that, which may show little else."""
        image, artifact_classes = add_random_artifact(self.real_image, self.staining.white, self.rng)
        image = self.change.apply(image)
        is_clean = artifact_classes == TISSUE_CLASS
        classes = np.where(is_clean, self.classes, artifact_classes)
        clean_pixels = self.image[::4, ::4][is_clean[::4, ::4]]
        self._add_view("artifact", image, classes, clean_pixels)
        window = draw_window(len(image), 224, self.rng)
        self._add_view("artifact patch", image[window], classes[window], clean_pixels)

    def create_scenes(self, subset):
        """Return a list with the Scene, or an empty one if the original has too little tissue."""
        views = [view for view in self.views if view is not None]
        return [Scene(subset, views)] if self.views[0] is not None and len(views) > 1 else []


def draw_window(image_size, size, rng):
    """Return the slices of a random square."""
    y, x = rng.integers(image_size - size + 1, size=2)
    return np.s_[y : y + size, x : x + size]


def magnify_field(labeled, rng):
    """Return part of a labeled field, enlarged by up to 1.5 to its size, which covers scanners beyond 40x."""
    part = labeled[draw_window(len(labeled), int(len(labeled) / rng.uniform(1, 1.5)), rng)]
    size = labeled.shape[:2]
    image = Image.fromarray(part[..., :3]).resize(size, Image.Resampling.BILINEAR)
    return np.dstack([image, Image.fromarray(part[..., 3]).resize(size, Image.Resampling.NEAREST)])


def create_field_scenes(subset, labeled, staining, rng, factors=(2, 4)):
    """Return the scene of one field, which is downsampled by each of `factors`."""
    builder = SceneBuilder(labeled, staining, rng)
    for _ in range(2):
        builder.add_batch_view()
        builder.add_laboratory_view()
    for factor in factors:
        builder.add_downsampled_view(factor)
    if "nuclei" in builder.class_colors:
        builder.add_composition_view()
        builder.add_nucleus_free_view()
    builder.add_artifact_views()
    return builder.create_scenes(subset)


def create_mosaic_scenes(fields, staining, rng):
    """Return the scene of a mosaic of all of a slide's `fields` at one downsample."""
    tiles = np.concatenate([split_tiles(labeled, TILE_SIZE) for labeled in fields])
    parts = [tiles[index][draw_window(TILE_SIZE, 170, rng)] for index in rng.permutation(len(tiles))[:36]]
    builder = SceneBuilder(join_tiles(np.array(parts)), staining, rng)
    for _ in range(2):
        builder.add_batch_view()
    builder.add_laboratory_view()
    for _ in range(PATCHES_PER_MOSAIC):
        size = rng.choice([96, 160, 224, 224, 224, 224, 256, 384])
        labeled = fields[rng.integers(len(fields))]
        builder.add_other_view("patch", labeled[draw_window(len(labeled), size, rng)])
    for index in rng.permutation(len(fields))[:2]:
        builder.add_other_view("field", fields[index])

    blood_fractions = (tiles[:, ::4, ::4, 3] == Label.BLOOD).mean((1, 2))
    bloody_tiles = tiles[np.argsort(-blood_fractions)[: np.count_nonzero(blood_fractions > 0.15)]]
    if len(bloody_tiles):
        builder.add_other_view("bloody", join_tiles(bloody_tiles[np.arange(4) % len(bloody_tiles)]))
        builder.add_other_view("bloody", rng.choice(bloody_tiles))
    return builder.create_scenes("mosaics")


def load_labeled_slide(cache_directory, slide):
    """Return the labeled fields of an AtlasSlide by downsample, and its Staining."""
    thumbnail = read_image(cache_directory / slide.name / "thumbnail.jpg")
    white = np.array(estimate_background(thumbnail, np.ones(thumbnail.shape[:2], np.bool_))[0])
    fields = {
        downsample: [read_image(path) for path in list_field_paths(cache_directory, slide, downsample)]
        for downsample in FIELD_COUNTS
    }
    labeled_fields, stains = label_fields(fields, white)
    colors = compute_class_colors(np.vstack(labeled_fields[2])[::3, ::3])
    levels = np.diag(compute_density(np.array([colors["nuclei"], colors["non-nuclear"]]), white))
    return labeled_fields, Staining(white, stains, levels)


def create_slide_scenes(cache_directory, slide):
    """Return all scenes of an AtlasSlide. Its random seed depends only on its name."""
    rng = np.random.default_rng(zlib.crc32(slide.name.encode()))
    labeled_fields, staining = load_labeled_slide(cache_directory, slide)
    scenes = []
    for downsample, fields in labeled_fields.items():
        for labeled in fields[: FIELD_SCENE_COUNTS[downsample]]:
            if downsample == 1:
                scenes += create_field_scenes("close", magnify_field(labeled, rng), staining, rng)
            else:
                scenes += create_field_scenes("wide", labeled, staining, rng, factors=[2] if downsample == 2 else [])
        for _ in range(MOSAIC_SCENE_COUNTS[downsample]):
            scenes += create_mosaic_scenes(fields, staining, rng)
    return scenes


def create_phantom_scenes(seed):
    """Return the scene of a random phantom, with views that have the same geometry and other stains."""
    rng = np.random.default_rng(seed)
    options = {"noise": rng.uniform(0.5, 3), "margin": rng.choice([0, 0.04, 0.12]), "overlap": rng.choice([0, 1, 1])}
    stains = Staining(np.array(DEFAULT_BACKGROUND)).stains

    def draw_labeled_phantom(strengths):
        random_stains = np.abs(stains + rng.normal(0, 0.05, (2, 3)))
        background = rng.uniform(236, 246) + rng.normal(0, 2, 3)
        phantom = draw_phantom(416, random_stains, background, strengths, 1000 + seed, **options)
        labels = np.select([phantom.nuclei, phantom.densities.any(2)], [Label.NUCLEUS, Label.NON_NUCLEAR])
        return np.dstack([phantom.image, labels.astype(np.uint8)]), background

    labeled, white = draw_labeled_phantom(np.exp(rng.normal(-0.05, 0.2, 2)))
    builder = SceneBuilder(labeled, Staining(white), rng, real_color_fraction=1)
    for factor in (2, 4):
        builder.add_downsampled_view(factor)
        builder.add_composition_view()
        builder.add_artifact_views()
        builder.add_other_view("patch", labeled[draw_window(len(labeled), 224, rng)])
    for _ in range(7):
        other, other_white = draw_labeled_phantom(np.exp(rng.normal(-0.1, 0.5, 2).clip(-1.3, 0.75)))
        indices = rng.integers(len(labeled), size=(2, PROBE_COUNT))
        probes = (other[*indices, :3], labeled[*indices, :3])
        image = np.ascontiguousarray(other[..., :3])
        builder.views.append(
            create_view("phantom", image, builder.classes, other_white, *probes, compute_class_colors(other))
        )
    return builder.create_scenes("phantoms")


def compute_palette(image):
    """Return (PROBE_COUNT, 3) colors that each represent about an equal fraction of `image`, by median cut."""
    clusters = np.array_split(sort_colors(image[::2, ::2].reshape(-1, 3)), 3)
    while len(clusters) < PROBE_COUNT:
        clusters += np.array_split(sort_colors(clusters.pop(0)), 2)
    return np.array([cluster.mean(0) for cluster in clusters]).round().astype(np.uint8)


def sort_colors(colors):
    """Sort `colors` (n, 3) along the CIELAB axis on which they vary most."""
    lab = rgb_to_lab(colors)
    return colors[np.argsort(lab[:, lab.std(0).argmax()])]


def create_protocol_scenes(paths):
    """Return a scene for each of the serial sections at `paths`, whose other views are the other sections."""
    images = [read_image(path) for path in paths]
    palettes = [compute_palette(image) for image in images]
    classes = np.full((1, 1), UNKNOWN_CLASS, np.int8)
    scenes = []
    for index, original_palette in enumerate(palettes):
        views = []
        for other_index in np.roll(np.arange(len(images)), -index):
            category = ORIGINAL if other_index == index else "protocol"
            white = np.quantile(images[other_index], 0.995, (0, 1))
            views.append(
                create_view(category, images[other_index], classes, white, palettes[other_index], original_palette)
            )
        scenes.append(Scene("protocols", views))
    return scenes

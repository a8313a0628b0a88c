"""The metrics of the agreement study, which the documentation of the default method defines."""

from collections import defaultdict
from itertools import combinations

import numpy as np
from agreement.images import (
    MOSAIC_TILE_SIZE,
    compute_cell_colors,
    downsample_image,
    load_hospital_fields,
    read_image,
    split_by_nuclear_density,
)
from agreement.restaining import create_restaining_function, estimate_lightest_color
from scipy import ndimage, stats

from wsinorm.color.density import rgb_to_density
from wsinorm.color.lab import rgb_to_lab

#: The default method is trained on this directory of protocols/, so the study omits it.
TRAINING_BLOCK = "blockA"
QUANTILES = np.linspace(0.02, 0.98, 49)
MAX_TISSUE_LIGHTNESS = 85
PATCH_SIZE = 224
#: A patch whose result differs by more than this, in CIE76, is an outlier.
OUTLIER_DELTA_E = 10


def sample_lab(image, step=2):
    """Return the CIELAB colors (n, 3) of every `step`-th row and column."""
    return rgb_to_lab(image[::step, ::step].reshape(-1, 3))


def compute_mean_distance(first, second):
    """Return the mean CIE76 distance between CIELAB colors (..., 3)."""
    return np.linalg.norm(first - second, axis=-1).mean()


def compute_lab_quantiles(image):
    """Return the QUANTILES of each CIELAB channel, as (quantiles, 3)."""
    return np.quantile(sample_lab(image), QUANTILES, axis=0)


def compute_image_distance(first, second, step=2):
    """Return the mean CIE76 distance between two aligned images."""
    return compute_mean_distance(sample_lab(first, step), sample_lab(second, step))


def compute_class_contrast(first, second):
    """Return the distance between the means of two sets of CIELAB colors (n, 3), relative to their spread."""
    return compute_mean_distance(first.mean(0), second.mean(0)) / np.sqrt((first.var(0) + second.var(0)).sum())


def compute_hue_correlation(before, after):
    """Return Spearman's correlation of red / (red + green) density, over the darker half of the image."""
    density_before = _sample_density(before)
    total_density = density_before.sum(1)
    is_tissue = total_density > max(np.median(total_density), 0.3)
    fractions_before = _compute_red_fraction(density_before[is_tissue])
    fractions_after = _compute_red_fraction(_sample_density(after)[is_tissue])
    return stats.spearmanr(fractions_before, fractions_after).statistic


def _sample_density(image):
    return rgb_to_density(image[::4, ::4].reshape(-1, 3), estimate_lightest_color(image))


def _compute_red_fraction(density):
    return density[:, 0] / density[:, :2].sum(1).clip(1e-3)


def compute_dark_detail_ratio(before, after):
    """Return the gain in detail of a mosaic's darkest fifth of tiles, relative to that of the other tiles.

    Both images are downsampled by 2. The three lightest tiles are mostly background, and are excluded.
    """
    tile_size = MOSAIC_TILE_SIZE // 2
    row_count = len(before) // tile_size

    def average_tiles(values):
        return values.reshape(row_count, tile_size, -1, tile_size).mean((1, 3)).ravel()

    def measure_detail(lab):
        high_pass = lab - ndimage.gaussian_filter(lab, 4, axes=(0, 1))
        return average_tiles(np.linalg.norm(high_pass, axis=2))

    lab_before = sample_lab(before, 1).reshape(before.shape)
    lab_after = sample_lab(after, 1).reshape(after.shape)
    gains = measure_detail(lab_after) / measure_detail(lab_before)
    by_lightness = np.argsort(average_tiles(lab_before[..., 0]))
    darkest, others = np.split(gains[by_lightness[:-3]], [len(gains) // 5])
    return darkest.mean() / others.mean()


class AgreementStudy:
    """The metrics of one normalizer. An image that it rejects is used unchanged."""

    def __init__(self, normalizer, data_directory):
        self.normalizer = normalizer
        self.data_directory = data_directory
        self.rejected_count = 0

    def find_paths(self, pattern):
        paths = sorted(self.data_directory.glob(pattern))
        return [path for path in paths if path.parent.name != TRAINING_BLOCK]

    def normalize(self, image):
        try:
            return self.normalizer(np.ascontiguousarray(image))
        except Exception:  # The other tools raise arbitrary exceptions, and one image must not end the study.
            self.rejected_count += 1
            return image

    def compute_metrics(self):
        """Return the mean of each metric, by name."""
        measurements = {
            **self.measure_close_fields(),
            **self.measure_wide_fields(),
            **self.measure_mosaics(),
            **self.measure_masked_fields(),
            **self.measure_sections(),
        }
        metrics = {name: float(np.mean(values)) for name, values in measurements.items()}
        return metrics | {"refused": self.rejected_count}

    def measure_close_fields(self):
        """Measure the spread of each cell type's color, and the effect of magnification."""
        colors_by_type = defaultdict(list)
        scale_distances = []
        for path in self.find_paths("hospitals/close/*"):
            image = read_image(path)
            result = self.normalize(image)
            small_result = self.normalize(downsample_image(image, 4))
            scale_distances.append(compute_image_distance(small_result, downsample_image(result, 4), 1))
            for cell_type, color in compute_cell_colors(result, path).items():
                colors_by_type[cell_type].append(rgb_to_lab(color[None])[0])
        deviations = np.concatenate(
            [np.linalg.norm(colors - np.mean(colors, 0), axis=1) for colors in colors_by_type.values()]
        )
        return {"cells": deviations, "worst": np.quantile(deviations, 0.95), "scale": scale_distances}

    def measure_wide_fields(self):
        """Measure the effect of adding another field of the same slide, and of simulated restaining."""
        paths_by_slide = defaultdict(list)
        for path in self.find_paths("hospitals/wide/*"):
            slide = load_hospital_fields(path.parents[1])[path.stem]["slide"]
            paths_by_slide[slide].append(path)
        groups = list(paths_by_slide.values()) + [[path] for path in self.find_paths("mosaics/*")]

        rng = np.random.default_rng(1)
        context_distances = []
        restain_distances = []
        for first_path, *other_paths in groups:
            image = read_image(first_path)
            result = self.normalize(image)
            restained = create_restaining_function(image, rng)(image)
            restain_distances.append(compute_image_distance(self.normalize(restained), result, 4))
            if other_paths:
                joint_result = self.normalize(np.hstack([image, read_image(other_paths[0])]))
                context_distances.append(compute_image_distance(joint_result[:, : image.shape[1]], result, 4))
        return {"company": context_distances, "restain": restain_distances}

    def measure_mosaics(self):
        """Measure how well hue order and detail are preserved, and the effect of fitting each patch alone."""
        hue_correlations = []
        detail_ratios = []
        patch_distances = []
        for path in self.find_paths("mosaics/*"):
            image = read_image(path)
            result = self.normalize(image)
            small_image = downsample_image(image, 2)
            small_result = downsample_image(result, 2)
            hue_correlations.append(compute_hue_correlation(small_image, small_result))
            detail_ratios.append(compute_dark_detail_ratio(small_image, small_result))
            for row, column in np.ndindex(image.shape[0] // MOSAIC_TILE_SIZE, image.shape[1] // MOSAIC_TILE_SIZE):
                top = row * MOSAIC_TILE_SIZE
                left = column * MOSAIC_TILE_SIZE
                patch = np.s_[top : top + PATCH_SIZE, left : left + PATCH_SIZE]
                patch_distances.append(compute_image_distance(self.normalize(image[patch]), result[patch]))
        return {
            "order": min(hue_correlations),
            "detail": min(detail_ratios),
            "patches": patch_distances,
            "wild": np.where(np.array(patch_distances) > OUTLIER_DELTA_E, 100, 0),
        }

    def measure_masked_fields(self):
        """Measure the spread of both classes' colors, the effect of tissue composition, and nuclear contrast."""
        nuclear_colors = []
        non_nuclear_colors = []
        composition_distances = []
        contrast_ratios = []
        for path in self.find_paths("labs/images/*"):
            image = read_image(path)
            mask = read_image(path.parents[1] / "masks" / f"{path.stem}.png", "L") > 0
            result = self.normalize(image)
            before = sample_lab(image)
            after = sample_lab(result)
            is_nuclear = mask[::2, ::2].ravel()
            is_non_nuclear = ~is_nuclear & (before[:, 0] < MAX_TISSUE_LIGHTNESS)
            nuclear_colors.append(np.median(after[is_nuclear], 0))
            non_nuclear_colors.append(np.median(after[is_non_nuclear], 0))

            mosaics = split_by_nuclear_density(image, mask)
            expected_mosaics = split_by_nuclear_density(result, mask)
            for mosaic, expected in zip(mosaics, expected_mosaics, strict=True):
                composition_distances.append(compute_image_distance(self.normalize(mosaic), expected))

            contrast_before = compute_class_contrast(before[is_nuclear], before[is_non_nuclear])
            contrast_after = compute_class_contrast(after[is_nuclear], after[is_non_nuclear])
            contrast_ratios.append(contrast_after / contrast_before)
        return {
            "nuclei": compute_mean_distance(np.array(nuclear_colors), np.mean(nuclear_colors, 0)),
            "rest": compute_mean_distance(np.array(non_nuclear_colors), np.mean(non_nuclear_colors, 0)),
            "composition": composition_distances,
            "contrast": contrast_ratios,
        }

    def measure_sections(self):
        """Measure the distance between the scans of one section, and between the staining protocols of one block."""
        distances = defaultdict(list)
        for dataset in ("scanners", "protocols"):
            for directory in sorted({path.parent for path in self.find_paths(f"{dataset}/*/*")}):
                results = [self.normalize(read_image(path)) for path in sorted(directory.iterdir())]
                quantiles = [compute_lab_quantiles(result) for result in results]
                pair_distances = [compute_mean_distance(*pair) for pair in combinations(quantiles, 2)]
                distances[dataset].append(np.mean(pair_distances))
                if dataset == "scanners":
                    first, second = [downsample_image(result, 8) for result in results]
                    distances["aligned"].append(compute_image_distance(first, second, 1))
        return distances

"""The training set as tensors, and the sampling of batches from it."""

from collections import Counter, defaultdict

import numpy as np
import torch
from dataset import CLASS_LABELS, POINT_COUNT

from wsinorm.methods.rfcc.fit import PointBatch
from wsinorm.methods.rfcc.white_point import compute_light_colors, estimate_white_point

#: For each subset: the number of scenes in a batch, and the number of views per scene in addition to the original.
BATCH_COMPOSITION = {"close": (7, 4), "wide": (3, 4), "mosaics": (5, 6), "protocols": (1, 2), "phantoms": (2, 5)}
CLASS_NAMES = tuple(CLASS_LABELS)
#: Tensors for all views are computed in chunks of this many.
CHUNK_SIZE = 128


class TrainingSet:
    """The fields of all views of `scenes`, stacked. Colors are float32 columns (views, 3, n), from 0 to 255."""

    def __init__(self, scenes):
        views = [view for scene in scenes for view in scene.views]

        def stack_values(name, dtype=np.float32):
            return torch.as_tensor(np.array([getattr(view, name) for view in views], dtype))

        self.categories = np.array([view.category for view in views])
        self.subsets = np.array([scene.subset for scene in scenes for _ in scene.views])
        self.vectors = stack_values("vectors", np.int16)
        self.is_valid = (torch.arange(POINT_COUNT) < stack_values("point_count")[:, None])[:, None]
        self.pixels_per_point = stack_values("pixels_per_point")[:, None, None]
        self.point_classes = stack_values("point_classes", np.int8)
        self.backgrounds = stack_values("background")[..., None]
        self.background_fractions = stack_values("background_fraction")[:, None, None]
        chunks = zip(self.vectors.split(CHUNK_SIZE), self.is_valid.split(CHUNK_SIZE), strict=True)
        self.light_colors = torch.cat(
            [compute_light_colors(vectors.float(), is_valid.float(), torch) for vectors, is_valid in chunks]
        )
        self.true_whites = stack_values("true_white")[..., None]
        self.probes = stack_values("probes").mT
        self.original_probes = stack_values("original_probes").mT
        #: (views, classes), in the order of CLASS_NAMES.
        self.has_class = torch.tensor([[name in view.class_colors for name in CLASS_NAMES] for view in views])
        class_colors = [[view.class_colors.get(name, view.probes[0]) for name in CLASS_NAMES] for view in views]
        self.class_colors = torch.as_tensor(np.array(class_colors, np.float32)).mT

        self._view_ranges = defaultdict(list)
        start = 0
        for scene in scenes:
            self._view_ranges[scene.subset].append(range(start, start + len(scene.views)))
            start += len(scene.views)

    def __len__(self):
        return len(self.categories)

    def estimate_whites(self, white_network, indices=slice(None)):
        """Return the white points (n, 3, 1) of the views `indices`."""
        observations = (self.backgrounds, self.background_fractions, self.light_colors)
        return estimate_white_point(*[values[indices] for values in observations], white_network, torch)

    def get_points(self, white_network, indices):
        """Return the PointBatch of the views `indices`."""
        return PointBatch(
            vectors=self.vectors[indices].float(),
            is_valid=self.is_valid[indices].float(),
            pixels_per_point=self.pixels_per_point[indices],
            white=self.estimate_whites(white_network, indices),
        )

    def map_views(self, white_network, function):
        """Concatenate the tensors that `function(points)` returns for chunks of all views."""
        starts = range(0, len(self), CHUNK_SIZE)
        results = [function(self.get_points(white_network, slice(start, start + CHUNK_SIZE))) for start in starts]
        return [torch.cat(tensors) for tensors in zip(*results, strict=True)]

    def sample_views(self, rng):
        """Return the indices of a batch of views, and for each the index in the batch of its scene's original."""
        view_indices = []
        original_indices = []
        for subset, (scene_count, view_count) in BATCH_COMPOSITION.items():
            view_ranges = self._view_ranges[subset]
            for scene_index in rng.choice(len(view_ranges), scene_count, replace=False):
                original, *candidates = view_ranges[scene_index]
                # Oversample rare categories.
                category_counts = Counter(self.categories[candidates])
                weights = np.array([category_counts[category] for category in self.categories[candidates]]) ** -0.3
                sample_size = min(view_count, len(candidates))
                sample = rng.choice(candidates, sample_size, replace=False, p=weights / weights.sum())
                original_indices += [len(view_indices)] * (1 + sample_size)
                view_indices += [original, *sample]
        return np.array(view_indices), np.array(original_indices)

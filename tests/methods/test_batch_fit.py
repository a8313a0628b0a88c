"""The fit of H&E gives each image of a batch the anchors that it has alone, in NumPy and in PyTorch."""

import numpy as np
import pytest

import wsinorm
from wsinorm.methods.phantom import draw_phantom
from wsinorm.methods.rfcc.fit import PointBatch, fit_anchors
from wsinorm.methods.rfcc.polar import polar_to_rgb
from wsinorm.methods.rfcc.weights import load_model_weights
from wsinorm.methods.settings import FitSettings
from wsinorm.sampling.statistics import compute_image_statistics

#: They differ in their number of sample points, so that the batch needs padding.
IMAGES = [
    draw_phantom(size, strength=strength, seed=size, overlap=1).image
    for size, strength in [(224, (0.5, 1.3)), (128, 1), (300, (1.4, 0.4))]
]


def create_point_batch(profiles):
    all_descriptors = [
        compute_image_statistics(image, FitSettings().sampling_config)[0].descriptors for image in IMAGES
    ]
    counts = np.array([len(descriptors.vectors) for descriptors in all_descriptors])
    assert len(set(counts)) == len(IMAGES)
    vectors = [
        np.pad(descriptors.vectors, ((0, counts.max() - len(descriptors.vectors)), (0, 0))).T
        for descriptors in all_descriptors
    ]
    return PointBatch(
        vectors=np.float32(vectors),
        is_valid=np.float32(np.arange(counts.max()) < counts[:, None, None]),
        pixels_per_point=np.float32([[[descriptors.pixels_per_point]] for descriptors in all_descriptors]),
        white=np.float32([profile.white[:, None] for profile in profiles]),
    )


def convert_model(model, convert_array):
    networks = {
        name: type(arrays)(*map(convert_array, arrays))
        for name, arrays in model._asdict().items()
        if name != "constants"
    }
    return model._replace(**networks)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_batch_gives_the_anchors_of_separate_fits(library):
    xp = pytest.importorskip(library)

    def convert_array(array):
        return xp.asarray(array, dtype=xp.float32)

    profiles = [wsinorm.fit(image) for image in IMAGES]
    points = PointBatch(*map(convert_array, create_point_batch(profiles)))
    model = load_model_weights()
    batch_anchors, _ = fit_anchors(points, convert_model(model, convert_array), xp=xp)
    for polar_anchors, profile in zip(batch_anchors.tolist(), profiles, strict=True):
        anchors = polar_to_rgb(np.array(polar_anchors), profile.white, model.constants)
        assert anchors == pytest.approx(profile.parameters["anchors"], abs=0.1)

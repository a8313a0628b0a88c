"""The transform through which the engine applies a classifier to slides."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray

from wsinorm._utils.geometry import Region
from wsinorm.classify.model import Model, preprocess_pixels
from wsinorm.classify.tile import MIRROR_WIDTH, create_tile
from wsinorm.classify.tone_anchors import measure_tone_anchors
from wsinorm.classify.tone_map import ToneMap, create_tone_map
from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import Pixels
from wsinorm.engine.arguments import Fittable
from wsinorm.engine.earlier_outputs import find_source_slides
from wsinorm.engine.fit import convert_array_to_slide
from wsinorm.engine.profile_resolver import load_stored_profile
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.executors.base import Executor
from wsinorm.io import storage
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.readers.slide import Slide
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.writers.layout import Channel, PixelFormat
from wsinorm.methods.settings import FitOptions, Stains
from wsinorm.sampling.tissue_mask import TissueMasks

PROBABILITY_PIXEL_FORMAT = PixelFormat((Channel("Epithelium", "FFFFFF"),), fill=0)
#: An output value at or above this one, a probability of 0.5, counts as epithelium.
EPITHELIUM_THRESHOLD = 128


@dataclass(frozen=True)
class ClassificationTransform(Transform):
    """Writes 255 times the probability of epithelium, and counts the tissue and epithelium pixels."""

    name = "classify"
    image_format = "png"
    model: Model
    #: The source's tone anchors (6, 3), if the model has tone anchors and the source's pixels are available.
    source_anchors: Float64Array | None = field(default=None, compare=False)

    @staticmethod
    def from_options(
        model: Model,
        source: Fittable | None = None,
        icc: bool = False,
        stains: Stains | None = None,
        survey: str | None = None,
    ) -> ClassificationTransform:
        """Create a transform that normalizes and resamples each input as in training.

        If `source` is given, its profile is used for all inputs.
        """
        transform = ClassificationTransform(
            model,
            pixel_format=PROBABILITY_PIXEL_FORMAT,
            halo=model.classifier.receptive_radius + 2 * MIRROR_WIDTH,
            mpp=model.mpp,
            requires_mpp=True,
        )
        if model.reference is None:
            if any(option is not None for option in (source, stains, survey)):
                raise InvalidArgumentError(
                    t"the model was trained without normalization. Omit {Parameter('source')}, "
                    t"{Parameter('stains')} and {Parameter('survey')}."
                )
            return transform
        # The reference defines the training colors, whether or not the inputs are converted through ICC profiles.
        reference = model.reference.updated(icc=None)
        fit_options = FitOptions(stains=stains, survey=survey)
        normalizer = Normalizer.from_options(reference, source, icc, fit_options=fit_options)
        source_slide = None if model.tone_anchors is None else _open_source_slide(source, icc)
        return replace(
            transform,
            fit_settings=normalizer.fit_settings,
            reference=normalizer.reference,
            source=normalizer.source,
            source_anchors=None if source_slide is None else measure_tone_anchors(source_slide),
        )

    @override
    def with_slide_measurements(self, slide: Slide | SlideRef, masks: TissueMasks | None, executor: Executor) -> Self:
        if self.model.tone_anchors is None:
            return self
        return replace(self, source_anchors=executor.run_task("survey", measure_tone_anchors, slide, masks))

    @property
    def normalizer(self) -> Normalizer | None:
        """The normalization that precedes the classifier, if the model has one."""
        if self.fit_settings is None or self.reference is None:
            return None
        return Normalizer(fit_settings=self.fit_settings, source=self.source, reference=self.reference)

    @property
    def tone_map(self) -> ToneMap | None:
        """The map that replaces `normalizer`, if the model has tone anchors and the source has both stains."""
        if self.model.tone_anchors is None or self.source is None:
            return None
        return create_tone_map(self.source, self.source_anchors, self.model.tone_anchors)

    @override
    def get_settings(self) -> dict[str, Any]:
        return {"model": self.model.checksum}

    @override
    def compute_diagnostics(self) -> dict[str, Any]:
        return self.normalizer.compute_diagnostics() if self.normalizer else {}

    @override
    def apply(self, pixels: Pixels, region: Region, out: NDArray[Any]) -> dict[str, int]:
        input_region = region.pad(self.halo)
        rgb, tissue, scanned = preprocess_pixels(pixels, self.tone_map or self.normalizer)
        tissue_pixel_count = int(np.count_nonzero(tissue[region.get_slices_within(input_region)]))
        if tissue_pixel_count:
            tile = create_tile(rgb, tissue, input_region, scanned)
            out[..., 0] = np.rint(255 * self.model.classifier.predict(tile, region))
        else:
            out[...] = 0
        epithelium_pixel_count = int(np.count_nonzero(out >= EPITHELIUM_THRESHOLD))
        return {"classified_pixels": tissue_pixel_count, "epithelium_pixels": epithelium_pixel_count}


def _open_source_slide(source: Fittable | None, icc: bool) -> Slide | None:
    """Open `source` if it is one image or slide. Return None if it is a profile, or several images to be pooled."""
    if source is None or isinstance(source, list | tuple) or load_stored_profile(source):
        return None
    if not storage.is_path_or_url(source):
        return convert_array_to_slide(source)
    path = storage.normalize_path(source)
    return open_slide(path, icc=icc) if find_source_slides(path) == [path] else None


def epithelial_share(totals: Mapping[str, int] | None) -> float | None:
    """Return the fraction of the tissue that is epithelium, from an outcome's `totals`, or None without tissue."""
    if not totals or not totals.get("classified_pixels"):
        return None
    return totals["epithelium_pixels"] / totals["classified_pixels"]

"""Running several normalization methods on a set of images, and collecting the results."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from wsinorm.color.density import Float64Array
from wsinorm.color.pixels import Pixels, UInt8Array
from wsinorm.engine.arguments import Fittable
from wsinorm.engine.fit import fit_slide
from wsinorm.engine.stain_remedies import replace_remedy
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.errors import (
    InputError,
    InvalidArgumentError,
    Parameter,
    StainMismatchError,
    WsinormError,
    format_error,
    prefix_errors,
)
from wsinorm.evaluate.conclusions import format_probe_conclusion, format_recommendation
from wsinorm.evaluate.features import FeatureExtractor, LabeledPatches, PatchFeatures, sample_labeled_patches
from wsinorm.evaluate.images import EvaluationImage, Measurements, measure_image, read_evaluation_image
from wsinorm.evaluate.probes import ProbeResults, run_probes
from wsinorm.evaluate.summary import Comparison, summarize_measurements
from wsinorm.io.dataset import Sample
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import AUTO_STAINS, Compatible, FitOptions, Stains, is_auto_stains

logger = logging.getLogger(__name__)

MAX_CONTACT_SHEET_IMAGES = 12

#: Converts an array (height, width, 3) to another of the same shape.
ImageFunction = Callable[[UInt8Array], UInt8Array]


class MethodOutput(NamedTuple):
    """The result of one method on one image."""

    #: The normalized `EvaluationImage.rgb`.
    rgb: UInt8Array
    #: The stain vectors (k, 3), if the method estimated them from this image.
    stains: Float64Array | None = None
    #: Applies the same normalization to other pixels of the image.
    normalize: ImageFunction | None = None


#: Normalizes `image.rgb`. To wrap a plain function, use `lambda image: MethodOutput(function(image.rgb))`.
MethodRunner = Callable[[EvaluationImage], MethodOutput]


class Study(NamedTuple):
    """The result of comparing normalization methods."""

    #: The scores of each method.
    comparison: Comparison
    #: The contact sheet: for a few images, one crop of each method's output.
    sheet: dict[str, dict[str, UInt8Array]]
    #: An error message for each image that was excluded from the comparison.
    left_out: list[str]
    #: The accuracies of linear probes on an encoder's features, if an encoder was specified.
    probes: ProbeResults | None = None

    @property
    def verdicts(self) -> list[str]:
        """The conclusions: whether normalization helps the encoder, if there is one, and the recommended method."""
        recommendation = format_recommendation(self.comparison)
        if self.probes is None:
            return [recommendation]
        return [format_probe_conclusion(self.probes), recommendation]

    def __repr__(self) -> str:
        methods = ", ".join(self.comparison.scores)
        return f"<Study of {methods} on {len(self.comparison.samples)} images, with {len(self.left_out)} left out>"


class _SampleResult(NamedTuple):
    sample: Sample
    #: Both by method name. `crops` is empty unless the image is on the contact sheet.
    measurements: dict[str, Measurements]
    crops: dict[str, UInt8Array]
    features: PatchFeatures | None


def create_method_runner(
    method: str,
    reference: Fittable | None = None,
    *,
    stains: Stains | None = None,
    compatible: Compatible | None = None,
) -> MethodRunner:
    """Return the runner for a built-in method or `IDENTITY_METHOD`. The arguments are as in `wsinorm.normalize`."""
    if is_auto_stains(stains):
        raise InvalidArgumentError(
            t"{Parameter('stains', AUTO_STAINS)} does not apply to a comparison, whose measures assume that all "
            t"images have the same stains. Evaluate each stain set separately, such as {Parameter('stains', 'hdab')}."
        )
    if method == IDENTITY_METHOD:
        return lambda image: MethodOutput(image.rgb, normalize=np.asarray)
    fit_options = FitOptions(method=method, stains=stains, compatible=compatible)
    normalizer = Normalizer.from_options(reference, fit_options=fit_options)

    def run_method(image: EvaluationImage) -> MethodOutput:
        settings = normalizer.fit_settings
        source = fit_slide(image.slide, settings, masks=image.tissue_masks)
        image_normalizer = normalizer.with_single_use_source(source)

        def normalize(rgb: UInt8Array) -> UInt8Array:
            return image_normalizer(Pixels(rgb))

        # Fixed vectors carry no information about the image, and would score a deviation of 0.
        has_fixed_stains = "one-stain" in source.flags or np.array_equal(source.stains, settings.expected_stains)
        return MethodOutput(normalize(image.rgb), None if has_fixed_stains else source.stains, normalize)

    return run_method


def run_study(
    samples: Sequence[Sample],
    runners: Mapping[str, MethodRunner],
    progress: Callable[[Iterable[Any]], Iterable[Any]] = iter,
    extractor: FeatureExtractor | None = None,
    thread_count: int = 1,
) -> Study:
    """Run each method on each sample, with one image in memory per thread.

    An image that fails with any method is excluded for all methods, so that their scores remain comparable.
    `progress` wraps the iterator over the results, as tqdm does.
    """
    sheet_indices = np.linspace(0, len(samples) - 1, MAX_CONTACT_SHEET_IMAGES).round().astype(int)
    sheet_names = {samples[index].name for index in sheet_indices}
    if extractor is not None and IDENTITY_METHOD not in runners:
        runners = {**runners, IDENTITY_METHOD: create_method_runner(IDENTITY_METHOD)}

    def evaluate_or_report_error(sample: Sample) -> _SampleResult | str:
        logger.debug("Evaluating %s", sample.name)
        try:
            with prefix_errors(sample.path):
                return _evaluate_sample(sample, runners, extractor, keep_crops=sample.name in sheet_names)
        except StainMismatchError as error:
            if error.stains is None:
                return format_error(error)
            option = Parameter("stains", error.stains)
            return replace_remedy(error, t"Evaluate such images separately from the H&E ones, with {option}.")
        except (WsinormError, OSError) as error:
            return format_error(error)

    results = []
    errors = []
    with ThreadPoolExecutor(thread_count) as pool:
        for result in progress(pool.map(evaluate_or_report_error, samples, buffersize=thread_count)):
            if isinstance(result, _SampleResult):
                results.append(result)
            else:
                errors.append(result)
    if not results:
        raise InputError(t"no image could be measured. {errors[0]}")

    measured_samples = [result.sample for result in results]
    measurements = {method: [result.measurements[method] for result in results] for method in runners}
    sheet = {result.sample.name: result.crops for result in results if result.crops}
    probes = None
    if extractor is not None:
        features = [result.features for result in results]
        encoder = extractor.encoder
        probes = run_probes(measured_samples, features, encoder.name, encoder.digest, IDENTITY_METHOD)
    return Study(summarize_measurements(measured_samples, measurements), sheet, errors, probes)


def _evaluate_sample(
    sample: Sample, runners: Mapping[str, MethodRunner], extractor: FeatureExtractor | None, keep_crops: bool
) -> _SampleResult:
    image = read_evaluation_image(sample)
    patches = None
    features = None
    if extractor is not None:
        patches = sample_labeled_patches(image, sample)

    measurements = {}
    crops = {}
    features_by_method = {}
    for method, run_method in runners.items():
        output = run_method(image)
        measurements[method] = measure_image(image, output.rgb, output.stains)
        if keep_crops:
            crops[method] = output.rgb[image.crop.slices].copy()
        if extractor and patches and patches.labels:
            normalized_patches = _normalize_patches(patches, output)
            if normalized_patches is not None:
                features_by_method[method] = extractor(normalized_patches)
    if extractor and patches and patches.labels:
        features = PatchFeatures(patches.labels, features_by_method, extractor.extract_augmented(patches.rgb))
    return _SampleResult(sample, measurements, crops, features)


def _normalize_patches(patches: LabeledPatches, output: MethodOutput) -> UInt8Array | None:
    """Return the normalized patches (n, size, size, 3), or None if `output` can neither provide nor compute them."""
    if patches.regions:
        return np.stack([output.rgb[region.slices] for region in patches.regions])
    if output.normalize is None:
        return None
    return output.normalize(np.concatenate(patches.rgb)).reshape(patches.rgb.shape)

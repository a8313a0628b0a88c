"""Compare the time per patch on one core with torchstain and TIAToolbox: patches.py [--image IMAGE] [--json].

Each call gets a different patch. The tools are interleaved, and each result is the median over the rounds.
Requires torchstain and torch. The rows for augment are omitted unless TIAToolbox is installed.
"""

import argparse
import importlib.util
import json
import os
import time

# The libraries read these variables when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import numpy as np
import torch
import torchstain
from PIL import Image

import wsinorm
from wsinorm.methods.phantom import draw_phantom

PATCH_SIZES = (256, 512)
PATCH_COUNT = 12
ROUND_COUNT = 5


def sample_tissue_patches(image, size):
    """Return up to PATCH_COUNT random patches (size, size, 3) that are mostly tissue."""
    origins = np.random.default_rng(0).integers(0, np.array(image.shape[:2]) - size + 1, (40 * PATCH_COUNT, 2))
    patches = [image[y : y + size, x : x + size] for y, x in origins]
    tissue_patches = [patch for patch in patches if (patch[::8, ::8, 1] < 200).mean() > 0.5]
    return [patch.copy() for patch in tissue_patches[:PATCH_COUNT]]


def measure_milliseconds(functions, patches):
    """Return the median CPU milliseconds per patch of each of `functions`, by name, after one warm-up round."""
    durations = {name: [] for name in functions}
    for _ in range(ROUND_COUNT + 1):
        for name, function in functions.items():
            start_time = time.process_time()
            for patch in patches:
                function(patch)
            durations[name].append(1000 * (time.process_time() - start_time) / len(patches))
    return {name: float(np.median(milliseconds[1:])) for name, milliseconds in durations.items()}


def create_torchstain_function(backend, target):
    """Return a function that normalizes a patch to the image `target` with torchstain's Macenko."""

    def convert_image(rgb):
        return torch.from_numpy(rgb).permute(2, 0, 1).float() if backend == "torch" else rgb

    normalizer = torchstain.normalizers.MacenkoNormalizer(backend=backend)
    normalizer.fit(convert_image(target))
    return lambda patch: normalizer.normalize(convert_image(patch), stains=False)


def create_normalization_comparison(image, target):
    """Return wsinorm's functions and their baselines, each by name."""
    macenko_reference = wsinorm.fit(target, "macenko")
    rfcc_reference = wsinorm.fit(target, "rfcc")
    source = wsinorm.fit(image)
    functions = {
        "macenko, own fit": lambda patch: wsinorm.normalize(patch, macenko_reference),
        "rfcc, own fit": lambda patch: wsinorm.normalize(patch, rfcc_reference),
        "rfcc, known source": lambda patch: wsinorm.normalize(patch, rfcc_reference, source),
        "rfcc, the fit alone": wsinorm.fit,
    }
    baselines = {
        f"torchstain, {backend}": create_torchstain_function(backend, target) for backend in ("torch", "numpy")
    }
    return functions, baselines


def create_augmentation_comparisons(image):
    """Return two pairs of wsinorm's functions and their baselines: with a fit per patch, and with known stains."""
    import cv2
    from tiatoolbox.tools.stainaugment import StainAugmentor

    cv2.setNumThreads(1)
    source = wsinorm.fit(image)
    rng = np.random.default_rng(0)
    with_own_fit = (
        {"augment, own fit": lambda patch: wsinorm.augment(patch, rng=rng)},
        # A StainAugmentor keeps the stains of its first patch, so each fit needs a new instance.
        {"StainAugmentor, macenko": lambda patch: StainAugmentor("macenko")(patch)},
    )
    with_known_source = (
        {"augment, known source": lambda patch: wsinorm.augment(patch, source, rng=rng)},
        {"StainAugmentor, given stains": StainAugmentor("macenko", stain_matrix=np.array(source.stains))},
    )
    return [with_own_fit, with_known_source]


def print_comparison(size, functions, baselines, milliseconds, as_json):
    """Print one row for each of `functions`, relative to the fastest of `baselines`."""
    baseline = min(baselines, key=milliseconds.get)
    baseline_ms = milliseconds[baseline]
    for name in functions:
        function_ms = milliseconds[name]
        speedup = baseline_ms / function_ms
        if as_json:
            row = {"side": size, "task": name, "ms": function_ms, "peer": baseline, "peer_ms": baseline_ms}
            line = json.dumps(row | {"times_as_fast": speedup})
        else:
            line = f"{size} px  {name:22} {function_ms:6.2f} ms  {speedup:5.1f} x {baseline} ({baseline_ms:.1f} ms)"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--image", help="H&E image to crop the patches from (default: a phantom)")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    image = np.array(Image.open(args.image).convert("RGB")) if args.image else draw_phantom(1536, noise=4).image
    comparisons = [create_normalization_comparison(image, draw_phantom(512, strength=1.2, seed=1).image)]
    if importlib.util.find_spec("tiatoolbox"):
        comparisons += create_augmentation_comparisons(image)
    for size in PATCH_SIZES:
        for functions, baselines in comparisons:
            milliseconds = measure_milliseconds(functions | baselines, sample_tissue_patches(image, size))
            print_comparison(size, functions, baselines, milliseconds, args.json)


if __name__ == "__main__":
    main()

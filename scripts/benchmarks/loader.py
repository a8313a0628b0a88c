"""Benchmark wsinorm.torch on two cores: loader.py patches SLIDE [--slides 200] | loader.py batches SLIDE.

`patches` reads from --slides links to SLIDE, each with its own profile. `batches` needs a slide with much tissue, and
compares with whichever of torchstain, torch-staintools and stainx are installed.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
import openslide
import psutil
import torch
from torch.utils.data import DataLoader, Dataset

import wsinorm
from wsinorm.methods.phantom import draw_phantom
from wsinorm.torch import Augment, Normalize, Patches

#: With more slides, the slow variants are skipped: tissue detection, and OpenSlide with all handles open.
MAX_SLIDES_FOR_ALL_VARIANTS = 200
BATCH_SIZE = 64

get_openslide_handle = cache(openslide.OpenSlide)


class OpenSlideDataset(Dataset):
    """Unnormalized 256 px patches. `coordinates` has one array (n, 2) of x and y for each of `paths`."""

    def __init__(self, paths, coordinates):
        self.samples = []
        for path, origins in zip(paths, coordinates, strict=True):
            self.samples += [(path, origin) for origin in origins.tolist()]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, origin = self.samples[index]
        image = get_openslide_handle(path).read_region(origin, 0, (256, 256)).convert("RGB")
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def create_distinct_profiles(profile, count):
    """Return `count` variants of `profile`, so that no cache can treat two as equal."""
    return [profile.updated(white=profile.white - index / count) for index in range(count)]


def measure_second_epoch(dataset):
    """Return the patches per second once every slide is open, and the largest worker's memory in MiB."""
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=2, persistent_workers=True)
    for _ in range(2):
        start_time = time.perf_counter()
        for _ in loader:
            pass
    seconds = time.perf_counter() - start_time
    workers = psutil.Process().children(recursive=True)
    return len(dataset) / seconds, max(worker.memory_info().rss for worker in workers) / 2**20


def measure_patches(slide_path, slide_count):
    """Print the latency of the first batch, and the throughput against OpenSlide's."""
    run_all_variants = slide_count <= MAX_SLIDES_FOR_ALL_VARIANTS
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{index}.svs" for index in range(slide_count)]
        profile_paths = [f"{directory}/{index}.json" for index in range(slide_count)]
        profiles = create_distinct_profiles(wsinorm.fit(slide_path), slide_count)
        for path, profile_path, profile in zip(paths, profile_paths, profiles, strict=True):
            os.symlink(os.path.abspath(slide_path), path)
            profile.save(profile_path)
        create_dataset = partial(Patches, paths, sources=profile_paths, progress=False)

        rng = np.random.default_rng(0)
        patches_per_slide = max(6000 // slide_count, 4)
        with wsinorm.open(slide_path) as slide:
            mpp = float(slide.properties["openslide.mpp-x"])
            grid = np.array([(x, y) for x, y, _ in slide.patches(32, mpp=8 * mpp)])
        grid_coordinates = [grid[rng.integers(len(grid), size=patches_per_slide)] for _ in paths]
        shifted_coordinates = [origins + rng.integers(-128, 1, origins.shape) for origins in grid_coordinates]

        variants = {"given coordinates": grid_coordinates}
        if run_all_variants:
            variants["tissue"] = None
        for name, coordinates in variants.items():
            for path in paths:
                wsinorm.open(path, source=profile_paths[0]).close()  # Evict the previous variant's cached handles.
            start_time = time.perf_counter()
            next(iter(DataLoader(create_dataset(coords=coordinates), batch_size=32, shuffle=True)))
            print(f"First batch, on {name}: {time.perf_counter() - start_time:.1f} s")

        for name, coordinates in (("on a grid", grid_coordinates), ("anywhere", shifted_coordinates)):
            rate, mib = measure_second_epoch(create_dataset(coords=coordinates))
            baseline_rate = baseline_mib = np.nan
            if run_all_variants:
                baseline_rate, baseline_mib = measure_second_epoch(OpenSlideDataset(paths, coordinates))
            print(
                f"{name}: {rate:.0f}/s in {mib:.0f} MiB; "
                f"OpenSlide {baseline_rate:.0f}/s in {baseline_mib:.0f} MiB; {rate / baseline_rate:.2f} x"
            )


def create_baselines(target):
    """Return the installed libraries' normalizers, by name. They and `target` use (n, 3, h, w) floats from 0 to 1."""
    baselines = {}
    if find_spec("torchstain"):
        import torchstain

        macenko = torchstain.normalizers.MacenkoNormalizer(backend="torch")
        macenko.fit(target[0] * 255)
        baselines["torchstain"] = lambda batch: [macenko.normalize(image * 255, stains=False) for image in batch]
    if find_spec("torch_staintools"):
        from torch_staintools.constants import CONFIG
        from torch_staintools.normalizer import NormalizerBuilder

        CONFIG.ENABLE_COMPILE = False
        staintools_normalizer = NormalizerBuilder.build("macenko")
        staintools_normalizer.fit(target)
        baselines["torch-staintools"] = staintools_normalizer
    if find_spec("stainx"):
        import stainx

        stainx_normalizer = stainx.Macenko(device="cpu")
        stainx_normalizer.fit(target)
        baselines["stainx"] = stainx_normalizer.transform
    return baselines


def measure_batches(slide_path):
    """Print the time of each transform on one batch of 224 px patches, relative to the fastest baseline."""
    warnings.simplefilter("ignore")
    origins = [(x, y) for x, y, _ in wsinorm.open(slide_path).patches(224, stride=112, min_tissue=0.8)]
    selected_origins = origins[:: len(origins) // BATCH_SIZE][:BATCH_SIZE]
    dataset = OpenSlideDataset([slide_path], [np.array(selected_origins)])
    batch = torch.stack([dataset[index][:, :224, :224] for index in range(BATCH_SIZE)]).contiguous() / 255
    target = draw_phantom(512, strength=1.2, seed=1).image
    sources = create_distinct_profiles(wsinorm.fit(slide_path), BATCH_SIZE)

    baselines = create_baselines(torch.from_numpy(target).permute(2, 0, 1)[None] / 255)
    normalize = Normalize(target)
    transforms = baselines | {
        "macenko, own fits": Normalize(target, "macenko"),
        "default, own fits": normalize,
        "Augment": Augment(),
        "default, known sources": partial(normalize, source=sources),
        "Augment, known sources": lambda images: Augment()(images, source=sources),
        "Augment from a cohort": partial(Augment(cohort=sources[:8]), source=sources),
    }
    durations = {name: [] for name in transforms}
    for _ in range(6):
        for name, transform in transforms.items():
            start_time = time.perf_counter()
            transform(batch)
            durations[name].append(time.perf_counter() - start_time)
    # The first round is a warm-up.
    median_seconds = {name: statistics.median(seconds[1:]) for name, seconds in durations.items()}
    baseline_seconds = min(median_seconds[name] for name in baselines)
    for name, seconds in median_seconds.items():
        print(f"{name:26}{1000 * seconds:7.0f} ms {baseline_seconds / seconds:6.1f} x the fastest baseline")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["patches", "batches"])
    parser.add_argument("slide")
    parser.add_argument("--slides", type=int, default=200)
    args = parser.parse_args()
    if args.part == "patches":
        measure_patches(args.slide, args.slides)
    else:
        measure_batches(args.slide)


if __name__ == "__main__":
    main()

"""Compare random 256 px reads through wsinorm.open with unnormalized OpenSlide reads: read_region.py SLIDE..."""

import sys
import time

import numpy as np
import openslide

import wsinorm

READS_PER_ROUND = 500
ROUND_COUNT = 5
REGION_SIZE = (256, 256)
BASELINE = "OpenSlide read_region"


def measure_slide(path):
    """Return the median seconds per read, by reader."""
    source = openslide.OpenSlide(path)
    normalized = wsinorm.open(path)
    readers = {
        BASELINE: lambda origin: source.read_region(origin, 0, REGION_SIZE),
        "wsinorm read_region": lambda origin: normalized.read_region(origin, 0, REGION_SIZE),
        "OpenSlide, to an RGB array": lambda origin: np.asarray(
            source.read_region(origin, 0, REGION_SIZE).convert("RGB")
        ),
        "wsinorm read_array": lambda origin: normalized.read_array(origin, 0, REGION_SIZE),
    }
    rng = np.random.default_rng(0)
    durations = {name: [] for name in readers}
    for _ in range(ROUND_COUNT):
        for name, read in readers.items():
            # New origins for each reader, so that none benefits from tiles that another has cached.
            origins = rng.integers(0, np.subtract(source.dimensions, REGION_SIZE), (READS_PER_ROUND, 2)).tolist()
            start_time = time.perf_counter()
            for origin in origins:
                read(tuple(origin))
            durations[name].append((time.perf_counter() - start_time) / READS_PER_ROUND)
    return {name: np.median(seconds) for name, seconds in durations.items()}


def main(paths):
    for path in paths:
        median_seconds = measure_slide(path)
        print(path)
        for name, seconds in median_seconds.items():
            print(f"  {name:28}{1e3 * seconds:6.2f} ms {median_seconds[BASELINE] / seconds:6.2f} x as fast")


if __name__ == "__main__":
    main(sys.argv[1:])

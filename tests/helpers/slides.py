"""Helpers that create small slides, run the command line and read its outputs."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache

import numpy as np
import tifffile
import zarr

from helpers.processes import TIMEOUT_SECONDS, BoundedPopen
from wsinorm.methods.phantom import draw_phantom

COMMAND = [sys.executable, "-m", "wsinorm"]


@cache
def create_tissue_image(width=700, height=500, seed=0, **options):
    """Return a cached, read-only phantom whose stains and background differ from the built-in reference's."""
    defaults = {"stains": ((0.58, 0.73, 0.36), (0.12, 0.93, 0.34)), "background": (238, 234, 228), "strength": 0.8}
    image = draw_phantom((width, height), seed=seed, **(defaults | options)).image
    image.flags.writeable = False
    return image


def write_slide(path, rgb, tile=256, compression="zlib", mpp=0.5, levels=1, description=None, **options):
    """Write a tiled TIFF that OpenSlide can open, and return `path`.

    With an Aperio `description`, it is an SVS file. Each level is downsampled by 4. `options` go to tifffile.
    """
    with tifffile.TiffWriter(path) as writer:
        for level in range(levels):
            downsample = 4**level
            defaults = {"photometric": "rgb"}
            if mpp:
                pixels_per_cm = 1e4 / mpp / downsample
                defaults |= {"resolution": (pixels_per_cm, pixels_per_cm), "resolutionunit": "centimeter"}
            writer.write(
                rgb[::downsample, ::downsample],
                tile=(tile, tile),
                compression=compression,
                subfiletype=1 if level > 0 else 0,
                description=description,
                metadata=None,
                **(defaults | options),
            )
    return path


def run_cli(*arguments, **options):
    """Run wsinorm in a subprocess, and return the CompletedProcess with its output as text."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)


def start_cli(*arguments, **options):
    """Start wsinorm in a subprocess, and return the BoundedPopen."""
    return BoundedPopen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True, **options)


@contextmanager
def start_viewer(*arguments, **options):
    """Provide the URL that `wsinorm view` prints, and its process, which must exit on SIGTERM after the block."""
    with start_cli("view", *arguments, "--no-browser", stdout=subprocess.PIPE, **options) as process:
        try:
            yield process.read_stdout_line(), process
        finally:
            process.terminate()
            _, stderr = process.communicate()
    assert process.returncode == 0, stderr


def read_output_levels(path):
    """Return each pyramid level as (height, width, channels), read by zarr or tifffile instead of by wsinorm."""
    if str(path).endswith(".zarr"):
        group = zarr.open_group(str(path), mode="r")
        datasets = group.attrs.get("ome", group.attrs)["multiscales"][0]["datasets"]
        return [np.moveaxis(group[dataset["path"]][:], 0, -1) for dataset in datasets]
    with tifffile.TiffFile(path) as tiff:
        base_page = tiff.pages.first
        reduced_pages = base_page.pages or tiff.pages[1:]  # SubIFDs, or else the following pages.
        return [page.asarray() for page in (base_page, *reduced_pages) if page.is_tiled]


def have_same_pixels(first_path, second_path):
    """Return whether two outputs are equal at every pyramid level."""
    level_pairs = zip(read_output_levels(first_path), read_output_levels(second_path), strict=True)
    return all(np.array_equal(first, second) for first, second in level_pairs)


def compute_expected_downsample(image):
    """Return the 2 x 2 means of `image` (height, width, channels), including partial blocks. uint8 rounds half up."""
    height, width, channel_count = image.shape
    padded = np.pad(image.astype(float), ((0, height % 2), (0, width % 2), (0, 0)), constant_values=np.nan)
    means = np.nanmean(padded.reshape(len(padded) // 2, 2, -1, 2, channel_count), (1, 3))
    return np.floor(means + 0.5).astype(np.uint8) if image.dtype == np.uint8 else means


def get_file_stamps(directory):
    """Return the inode and mtime of each file under `directory`, by relative path, to detect later writes."""
    stamps = {}
    for parent, _, names in os.walk(directory):
        for name in names:
            path = os.path.join(parent, name)
            stat = os.stat(path)
            stamps[os.path.relpath(path, directory)] = (stat.st_ino, stat.st_mtime_ns)
    return stamps


def wait_until(condition, timeout_seconds=120):
    """Poll `condition()`, and return its first true result."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(0.01)

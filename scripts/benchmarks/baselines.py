"""Run one of the baselines for whole slides, on all cores: baselines.py NAME SLIDE OUT.

rewrite     no normalization: decode tiles directly from the file, downsample three times, compress with Blosc, write
numpy       the same pyramid, read through OpenSlide, with one fixed stain matrix applied to the tissue in NumPy
torchstain  the same, with torchstain's Macenko fitted to each patch of tissue
vips        no normalization: libvips converts the slide to a pyramidal JPEG TIFF
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import numpy as np

TILES_PER_BLOCK_AXIS = 8
SOURCE_STAINS = np.float32([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
TARGET_STAINS = np.float32([[0.60, 0.74, 0.30], [0.15, 0.92, 0.36]])


@cache
def initialize_worker(baseline, slide_path):
    """Return this process's single-threaded codec and its open slide."""
    import cv2
    import numcodecs
    import openslide
    import tifffile

    cv2.setNumThreads(1)
    numcodecs.blosc.use_threads = False
    slide = tifffile.TiffFile(slide_path) if baseline == "rewrite" else openslide.OpenSlide(slide_path)
    return numcodecs.Blosc("zstd", 1, numcodecs.Blosc.NOSHUFFLE), slide


def decode_block(tiff, x, y, block_size):
    """Return the level-0 pixels (block_size, block_size, 3) at (x, y), padded with white."""
    page = tiff.pages.first
    tile_size = page.tilewidth
    row_count, column_count, _ = page.chunked
    first_row = y // tile_size
    first_column = x // tile_size
    block = np.full((block_size, block_size, 3), 255, np.uint8)
    for row in range(min(TILES_PER_BLOCK_AXIS, row_count - first_row)):
        for column in range(min(TILES_PER_BLOCK_AXIS, column_count - first_column)):
            index = (first_row + row) * column_count + first_column + column
            data = os.pread(tiff.filehandle.fileno(), page.databytecounts[index], page.dataoffsets[index])
            pixels, *_ = page.decode(data, index, jpegtables=page.jpegtables)
            block[row * tile_size : (row + 1) * tile_size, column * tile_size : (column + 1) * tile_size] = pixels[0]
    return block


def normalize_with_numpy(patch):
    """Replace SOURCE_STAINS with TARGET_STAINS in `patch` (height, width, 3)."""
    density = np.log(255 / patch.reshape(-1, 3).clip(1).astype(np.float32))
    concentrations = (density @ np.linalg.pinv(SOURCE_STAINS)).clip(0)
    return (255 * np.exp(-concentrations @ TARGET_STAINS)).astype(np.uint8).reshape(patch.shape)


def normalize_with_torchstain(patch):
    """Fit and normalize `patch` (height, width, 3)."""
    import torch
    from torchstain import normalizers

    normalizer = normalizers.MacenkoNormalizer("torch")
    try:
        return normalizer.normalize(torch.tensor(patch).permute(2, 0, 1).float(), stains=False)[0]
    except RuntimeError, IndexError:  # Too little tissue to fit.
        return patch


def write_block(baseline, slide_path, output_directory, block_size, origin):
    """Read and transform the block at `origin`, and write four pyramid levels of it."""
    import cv2

    codec, slide = initialize_worker(baseline, slide_path)
    x, y = origin
    if baseline == "rewrite":
        block = decode_block(slide, x, y, block_size)
    else:
        normalize = normalize_with_numpy if baseline == "numpy" else normalize_with_torchstain
        block = np.array(slide.read_region(origin, 0, (block_size, block_size)).convert("RGB"))
        for strip in np.vsplit(block, 4):
            for patch in np.hsplit(strip, 4):
                tissue_fraction = (patch[::8, ::8].min(-1) < 200).mean()
                if tissue_fraction >= 0.02:
                    patch[...] = normalize(patch)
    for level in range(4):
        with open(os.path.join(output_directory, f"{level}-{x}-{y}"), "wb") as file:
            file.write(codec.encode(np.stack(cv2.split(block))))
        next_size = len(block) // 2
        block = cv2.resize(block, (next_size, next_size), interpolation=cv2.INTER_AREA)


def convert_with_vips(slide_path, output_path):
    """Write a pyramidal JPEG TIFF."""
    import pyvips

    pyvips.Image.tiffload(slide_path).tiffsave(
        output_path, compression="jpeg", Q=85, tile=True, tile_width=512, tile_height=512, pyramid=True, bigtiff=True
    )


def main(baseline, slide_path, output_path):
    if baseline == "vips":
        convert_with_vips(slide_path, output_path)
        return
    import openslide

    with openslide.OpenSlide(slide_path) as slide:
        width, height = slide.dimensions
        block_size = TILES_PER_BLOCK_AXIS * int(slide.properties["openslide.level[0].tile-width"])
    os.mkdir(output_path)
    origins = [(x, y) for y in range(0, height, block_size) for x in range(0, width, block_size)]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(partial(write_block, baseline, slide_path, output_path, block_size), origins))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Generate a large slide from random crops of a small one: make_slide.py OUT --gigapixels 1 [--source SLIDE].

No tile repeats. About 45% of the area is tissue, in a few large pieces. Without --source, a phantom is cropped.
"""

import argparse
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg
import tifffile
from PIL import Image

from wsinorm.io.readers.registry import open_slide
from wsinorm.methods.phantom import draw_phantom

TILE_SIZE = 240
TISSUE_FRACTION = 0.45
KINDS = ("jpeg", "single-level", "jpeg2000", "dicom")


def find_crop_origins(image):
    """Return the y and x (n, 2) of the crops that are mostly tissue, and of the crops with the least tissue."""
    is_stained = image.min(-1) < 200
    table = np.pad(is_stained.cumsum(0, np.int32).cumsum(1, np.int32), ((1, 0), (1, 0)))
    size = TILE_SIZE
    stained_counts = table[size:, size:] - table[:-size, size:] - table[size:, :-size] + table[:-size, :-size]
    fractions = stained_counts / size**2
    return np.argwhere(fractions > 0.6), np.argwhere(fractions <= fractions.min())


def generate_base_tiles(image, tiles_per_axis, rng, next_level):
    """Yield random crops of `image` as level-0 tiles, and write each into `next_level`, downsampled by 4."""
    rotations = [np.ascontiguousarray(np.rot90(image, count)) for count in range(4)]
    crop_origins = [find_crop_origins(rotation) for rotation in rotations]
    coarse_noise = Image.fromarray(rng.random((6, 6), np.float32))
    noise = np.asarray(coarse_noise.resize((tiles_per_axis, tiles_per_axis), Image.BICUBIC))
    is_background = noise < np.quantile(noise, 1 - TISSUE_FRACTION)
    reduced_size = TILE_SIZE // 4
    for row, column in np.ndindex(tiles_per_axis, tiles_per_axis):
        rotation_index = rng.integers(4)
        tissue_origins, background_origins = crop_origins[rotation_index]
        origins = background_origins if is_background[row, column] else tissue_origins
        y, x = origins[rng.integers(len(origins))]
        tile = rotations[rotation_index][y : y + TILE_SIZE, x : x + TILE_SIZE]
        top = row * reduced_size
        left = column * reduced_size
        next_level[top : top + reduced_size, left : left + reduced_size] = Image.fromarray(tile).reduce(4)
        yield tile


def iter_tiles(level):
    """Yield the tiles of the square image `level` in row-major order, with edge padding."""
    for y in range(0, len(level), TILE_SIZE):
        for x in range(0, len(level), TILE_SIZE):
            tile = level[y : y + TILE_SIZE, x : x + TILE_SIZE]
            yield np.pad(tile, ((0, TILE_SIZE - tile.shape[0]), (0, TILE_SIZE - tile.shape[1]), (0, 0)), "edge")


def encode_tiles(tiles, kind):
    """Yield each of `tiles` as JPEG 2000 or JPEG bytes."""
    for tile in tiles:
        pixels = np.ascontiguousarray(tile)
        if kind == "jpeg2000":
            yield imagecodecs.jpeg2k_encode(pixels, level=36, codecformat="j2k", reversible=False)
        else:
            yield simplejpeg.encode_jpeg(pixels, 70)


def generate_levels(image, tiles_per_axis, kind, rng):
    """Yield each level's size and encoded tiles. Consume a level's tiles before requesting the next level."""
    size = tiles_per_axis * TILE_SIZE
    level1 = np.empty((size // 4, size // 4, 3), np.uint8)
    yield size, encode_tiles(generate_base_tiles(image, tiles_per_axis, rng, level1), kind)
    if kind != "single-level":
        yield size // 4, encode_tiles(iter_tiles(level1), kind)
        level2 = np.asarray(Image.fromarray(level1).reduce(4))
        yield size // 16, encode_tiles(iter_tiles(level2), kind)


def make_slide(path, gigapixels, source=None, kind="jpeg", seed=0):
    """Write a square slide of about `gigapixels` in one of KINDS, and return `path`."""
    if source:
        slide = open_slide(source)
        image = slide.read(slide.size.region).rgb
    else:
        image = draw_phantom(3072, noise=3, margin=0.15).image
    tiles_per_axis = max(round((gigapixels * 1e9) ** 0.5 / TILE_SIZE / 4) * 4, 4)
    levels = generate_levels(image, tiles_per_axis, kind, np.random.default_rng(seed))
    if kind == "dicom":
        write_dicom(Path(path), levels)
    else:
        write_aperio(Path(path), levels, kind)
    return path


def write_aperio(path, levels, kind):
    """Write `levels` as an SVS file."""
    if kind == "jpeg2000":
        encoding = {"compression": 33005, "photometric": "rgb"}
    else:
        encoding = {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (1, 1)}
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for size, tiles in levels:
            writer.write(
                tiles,
                shape=(size, size, 3),
                dtype="u1",
                tile=(TILE_SIZE, TILE_SIZE),
                description=f"Aperio Image Library\n{size}x{size}|AppMag = 20|MPP = 0.5",
                metadata=None,
                **encoding,
            )


def write_dicom(directory, levels):
    """Write one file per level, with only the attributes that OpenSlide requires."""
    from pydicom import Dataset, FileMetaDataset, uid
    from pydicom.encaps import encapsulate

    directory.mkdir()
    series_uid = uid.generate_uid()
    for index, (size, tiles) in enumerate(levels):
        frames = list(tiles)
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        dataset.SOPClassUID = uid.VLWholeSlideMicroscopyImageStorage
        dataset.SOPInstanceUID = uid.generate_uid()
        dataset.SeriesInstanceUID = series_uid
        dataset.ImageType = ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED" if index else "NONE"]
        dataset.DimensionOrganizationType = "TILED_FULL"
        dataset.Rows = dataset.Columns = TILE_SIZE
        dataset.TotalPixelMatrixColumns = dataset.TotalPixelMatrixRows = size
        dataset.SamplesPerPixel = 3
        dataset.PhotometricInterpretation = "YBR_FULL_422"
        dataset.PlanarConfiguration = 0
        dataset.BitsAllocated = dataset.BitsStored = 8
        dataset.HighBit = 7
        dataset.PixelRepresentation = 0
        dataset.NumberOfFrames = len(frames)
        dataset.PixelData = encapsulate(frames)
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", metavar="OUT")
    parser.add_argument("--gigapixels", type=float, default=1)
    parser.add_argument("--source")
    parser.add_argument("--kind", choices=KINDS, default="jpeg")
    args = parser.parse_args()
    make_slide(args.path, args.gigapixels, args.source, args.kind)


if __name__ == "__main__":
    main()

"""The Pathology Atlas slides that training uses, as a cache of random fields.

Each slide is a DeepZoom pyramid in a git repository. Its directory in the cache holds `thumbnail.jpg`, and fields of
tissue that are named DOWNSAMPLE-INDEX.jpg. The finest level, whose downsample is 1, is 20x or 40x.
"""

import io
import math
import subprocess
import tomllib
import zlib
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

CATALOG_PATH = Path(__file__).with_suffix(".toml")
REPOSITORY_URL = "https://github.com/pathologyatlas/{}.git"
#: The size of a DeepZoom tile, without its overlap of one pixel.
TILE_SIZE = 254
#: A field is a square of this many tiles per side.
FIELD_TILE_COUNT = 3
#: The number of fields at each downsample.
FIELD_COUNTS = {1: 16, 2: 16, 4: 8}
MAX_THUMBNAIL_SIZE = 2048


class AtlasSlide(NamedTuple):
    """One slide of the catalog."""

    repository: str
    stem: str
    stain: str

    @property
    def name(self):
        """The name of the slide's directory in the cache."""
        return f"{self.repository}-{self.stem}"


class DeepZoomPyramid:
    """The pyramid `stem` at the head of a git repository. Levels are identified by their downsample."""

    def __init__(self, git_directory, stem):
        self._git_directory = git_directory
        self._stem = stem
        size = ElementTree.fromstring(read_git_file(git_directory, f"{stem}.dzi"))[0]
        self.shape = np.array([int(size.get("Height")), int(size.get("Width"))])

    def read_tiles(self, downsample, rows, columns):
        """Return the image (height, width, 3) that the tiles in the ranges `rows` and `columns` cover."""
        level = math.ceil(math.log2(self.shape.max() / downsample))
        strips = [np.hstack([self._read_tile(level, row, column) for column in columns]) for row in rows]
        return np.vstack(strips)

    def _read_tile(self, level, row, column):
        content = read_git_file(self._git_directory, f"{self._stem}_files/{level}/{column}_{row}.jpeg")
        tile = np.array(Image.open(io.BytesIO(content)).convert("RGB"))
        # The first row and column have no overlap before them.
        return tile[min(row, 1) :, min(column, 1) :][:TILE_SIZE, :TILE_SIZE]


def read_git_file(git_directory, path):
    """Return the content of `path` at the head of a repository."""
    return subprocess.check_output(["git", f"--git-dir={git_directory}", "cat-file", "blob", f"HEAD:{path}"])


def load_catalog():
    """Return the training slides, as a list of AtlasSlide."""
    paths_by_stain = tomllib.loads(CATALOG_PATH.read_text(encoding="utf-8"))
    return [AtlasSlide(*path.split("/"), stain) for stain, paths in paths_by_stain.items() for path in paths]


def extract_fields(git_directory, slide, cache_directory):
    """Write the thumbnail and the fields of `slide`. The fields are centered on seeded random points of tissue."""
    if not read_git_file(git_directory, "LICENSE").startswith(b"MIT License"):
        raise ValueError(f"the repository {slide.repository} does not have the MIT license")
    pyramid = DeepZoomPyramid(git_directory, slide.stem)
    thumbnail_downsample = 2 ** math.ceil(math.log2(pyramid.shape.max() / MAX_THUMBNAIL_SIZE))
    row_count, column_count = np.ceil(pyramid.shape / thumbnail_downsample / TILE_SIZE).astype(int)
    thumbnail = pyramid.read_tiles(thumbnail_downsample, range(row_count), range(column_count))
    is_tissue = (np.quantile(thumbnail, 0.95, axis=(0, 1)) - thumbnail).max(2) > 15
    tissue_points = np.argwhere(is_tissue) * thumbnail_downsample

    images = {"thumbnail": thumbnail}
    rng = np.random.default_rng(zlib.crc32(slide.name.encode()))
    for downsample, field_count in FIELD_COUNTS.items():
        stride = downsample * TILE_SIZE
        first_tiles = rng.choice(tissue_points, field_count) // stride - FIELD_TILE_COUNT // 2
        for index, (row, column) in enumerate(first_tiles.clip(0, pyramid.shape // stride - FIELD_TILE_COUNT)):
            rows = range(row, row + FIELD_TILE_COUNT)
            columns = range(column, column + FIELD_TILE_COUNT)
            images[f"{downsample}-{index:02}"] = pyramid.read_tiles(downsample, rows, columns)

    partial_directory = cache_directory / f"{slide.name}.partial"
    partial_directory.mkdir(parents=True, exist_ok=True)
    for name, image in images.items():
        Image.fromarray(image).save(partial_directory / f"{name}.jpg", quality=95, subsampling=0)
    partial_directory.rename(cache_directory / slide.name)


def download_slides(cache_directory):
    """Add the missing slides of the catalog to `cache_directory`, cloning one repository at a time."""
    slides_by_repository = defaultdict(list)
    for slide in load_catalog():
        if not (cache_directory / slide.name).exists():
            slides_by_repository[slide.repository].append(slide)
    for repository, slides in slides_by_repository.items():
        with TemporaryDirectory() as git_directory:
            url = REPOSITORY_URL.format(repository)
            subprocess.run(["git", "clone", "--bare", "--depth=1", url, git_directory], check=True)
            for slide in slides:
                extract_fields(git_directory, slide, cache_directory)


def list_field_paths(cache_directory, slide, downsample):
    """Return the paths of the fields of `slide` at one of the downsamples in FIELD_COUNTS."""
    return sorted((cache_directory / slide.name).glob(f"{downsample}-*.jpg"))

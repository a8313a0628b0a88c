"""The fork server of `helpers.faults` imports this, so that each child starts with its modules and kernels loaded."""

import tempfile
import threading

import s3fs  # noqa: F401

import wsinorm
from helpers import faults  # noqa: F401
from helpers.slides import create_tissue_image, write_slide

with tempfile.TemporaryDirectory() as directory:
    slide = write_slide(f"{directory}/in.tiff", create_tissue_image(160, 128), tile=64, compression=None)
    for name in ("out.zarr", "out.tiff", "out.png"):
        wsinorm.normalize_slide(slide, f"{directory}/{name}", chunk_size=32, workers=1)

# A child would inherit the locks that another thread holds, and nothing would release them.
assert threading.active_count() == 1, f"the fork server has other threads: {threading.enumerate()}"

"""The types of input file, and how each is recognized."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import IOBase
from typing import TYPE_CHECKING

from wsinorm._utils.console import mute_unhandled_log
from wsinorm.io import storage

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffFrame, TiffPage

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".qptiff")
SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs")
#: Hamamatsu's index files, which name the image files in their directory.
VMS_SUFFIXES = (".vms", ".vmu")

BIOFORMATS_REMEDY = "Convert it with `bioformats2raw IN OUT.zarr`."
_EXPORT_REMEDY = "Export it as SVS, TIFF or DICOM from the scanner's software."
_BIOFORMATS_SUFFIXES = (".vsi", ".lif", ".nd2", ".zvi", ".oir", ".ims", ".jp2", ".jpx")
_PROPRIETARY_SUFFIXES = (".isyntax", ".i2syntax", ".kfb", ".sdpc", ".mds", ".mdsx", ".tmap", ".ibl", ".zif", ".rts")
#: The remedy for each slide format that wsinorm cannot read. A search includes them, so that they are listed as failed.
UNSUPPORTED_SUFFIXES = {
    **dict.fromkeys(_BIOFORMATS_SUFFIXES, BIOFORMATS_REMEDY),
    **dict.fromkeys(_PROPRIETARY_SUFFIXES, _EXPORT_REMEDY),
}
INPUT_SUFFIXES = (*IMAGE_SUFFIXES, *TIFF_SUFFIXES, *SLIDE_SUFFIXES, *UNSUPPORTED_SUFFIXES)

#: The first four bytes of a classic TIFF and of a BigTIFF, in each byte order.
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_PLAIN_TIFF_PIXELS = 10**8
ZARR_GROUP_FILES = (".zgroup", "zarr.json")
DICOM_PREAMBLE_BYTES = 128
DICOM_SIGNATURE = b"DICM"


def get_suffix(path: str) -> str:
    """Return the last suffix of the file name in `path`, in lower case and with its dot."""
    return os.path.splitext(storage.get_file_name(path))[1].lower()


def get_slide_stem(path: str) -> str:
    """Return the file name in `path` without a known input suffix, and without ".ome" before that suffix."""
    file_name = storage.get_file_name(path)
    stem, suffix = os.path.splitext(file_name)
    if suffix.lower() not in (*INPUT_SUFFIXES, ".dcm", ".zarr"):
        return file_name
    if stem.lower().endswith(".ome"):
        return stem[: -len(".ome")]
    return stem


def is_zarr(path: str) -> bool:
    """Return whether `path` is a Zarr group. A URL is classified by its suffix, without a request."""
    if storage.is_url(path):
        return path.lower().endswith(".zarr")
    return any(os.path.exists(os.path.join(path, name)) for name in ZARR_GROUP_FILES)


def is_plain_image(path: str) -> bool:
    """Return whether `path` is a local photograph or patch, as opposed to a slide.

    A TIFF file is a plain image if every page is small and has neither tiles nor levels.
    """
    if storage.is_url(path):
        return False
    if not path.lower().endswith(TIFF_SUFFIXES):
        return path.lower().endswith(IMAGE_SUFFIXES)
    try:
        with open_tiff_quietly(path) as tiff:
            return all(is_plain_page(page) for page in tiff.pages)  # The first page may be a slide's label.
    except Exception as error:
        # One damaged file must not end the planning of a cohort. Opening it later reports the error.
        logger.debug("cannot read the TIFF header of %s: %s", path, error)
        return False


@contextmanager
def open_tiff_quietly(source: str | IOBase) -> Iterator[TiffFile]:
    """Open a TIFF file that may be damaged, and keep tifffile's log records about it from standard error."""
    import tifffile

    with mute_unhandled_log("tifffile"), tifffile.TiffFile(source) as tiff:
        yield tiff


def is_plain_page(page: TiffPage | TiffFrame) -> bool:
    """Return whether a TIFF page has no tiles, no SubIFDs and at most `MAX_PLAIN_TIFF_PIXELS` pixels."""
    keyframe = page.keyframe
    if keyframe.is_tiled or page.subifds:
        return False
    return keyframe.imagewidth * keyframe.imagelength <= MAX_PLAIN_TIFF_PIXELS


def is_dicom_candidate(file_name: str) -> bool:
    """Return whether `file_name` suits a DICOM file, which often has no suffix or a numeric one."""
    if file_name == "DICOMDIR" or file_name.startswith("."):
        return False
    suffix = os.path.splitext(file_name)[1].lower()
    return suffix in ("", ".dcm") or suffix[1:].isdigit()


def has_dicom_signature(path: str) -> bool:
    """Return whether the local file at `path` is readable and has DICOM's signature."""
    try:
        with open(path, "rb") as file:
            header = file.read(DICOM_PREAMBLE_BYTES + len(DICOM_SIGNATURE))
    except OSError:
        return False
    return header[DICOM_PREAMBLE_BYTES:] == DICOM_SIGNATURE


def is_dicom(path: str) -> bool:
    """Return whether the local file at `path` has the suffix ".dcm", or else a suitable name and the signature."""
    if path.lower().endswith(".dcm"):
        return True
    return is_dicom_candidate(os.path.basename(path)) and has_dicom_signature(path)

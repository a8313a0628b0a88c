"""The entry point for opening inputs, and the registry of readers.

To add a format, write a module with a function that returns a `Slide`, and add a loader for it to `READERS`.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from wsinorm._utils.geometry import Size
from wsinorm.errors import InputError, InputNotFoundError, UnsupportedInputError, prefix_errors
from wsinorm.io import file_types, storage
from wsinorm.io.readers import resample
from wsinorm.io.readers.image import open_image_slide
from wsinorm.io.readers.slide import Slide, check_size
from wsinorm.io.readers.zarr import list_zarr_scans, open_zarr_slide
from wsinorm.io.slide_files import list_dicom_series

logger = logging.getLogger(__name__)

#: The TIFF reader handles these vendors, whose files may contain several scans or data that OpenSlide misreads.
#: Only OpenSlide reads the TIFF files of its other vendors.
TIFF_READER_VENDORS = (None, "aperio", "generic-tiff")


@dataclass(frozen=True)
class InputProbe:
    """An input, with the properties by which a reader recognizes it."""

    path: str
    is_zarr: bool = False
    #: Whether it is a local file with a TIFF signature.
    is_tiff: bool = False

    @cached_property
    def vendor(self) -> str | None:
        """OpenSlide's name for the format of a local file, or None if OpenSlide does not recognize it."""
        import openslide

        return openslide.OpenSlide.detect_format(self.path)


#: Opens a scene of an input, or returns None if the input has another format.
type SlideLoader = Callable[[InputProbe, int | None], Slide | None]


def _load_zarr(probe: InputProbe, scene: int | None) -> Slide | None:
    if not probe.is_zarr:
        return None
    return open_zarr_slide(probe.path, scene)


def _load_remote_tiff(probe: InputProbe, scene: int | None) -> Slide | None:
    if not storage.is_url(probe.path):
        return None
    from wsinorm.io.readers.tiff import open_remote_tiff_slide

    return open_remote_tiff_slide(probe.path, scene)


def _load_image(probe: InputProbe, scene: int | None) -> Slide | None:
    # A .mrxs file is itself a JPEG, which contains only a preview.
    if probe.is_tiff or file_types.get_suffix(probe.path) == ".mrxs":
        return None
    return open_image_slide(probe.path, scene)


def _load_tiff(probe: InputProbe, scene: int | None) -> Slide | None:
    if not probe.is_tiff or probe.vendor not in TIFF_READER_VENDORS:
        return None
    from wsinorm.io.readers.tiff import open_tiff_slide

    return open_tiff_slide(probe.path, probe.vendor, scene)


def _load_dicom(probe: InputProbe, scene: int | None) -> Slide | None:
    if probe.vendor is None and file_types.has_dicom_signature(probe.path):
        raise UnsupportedInputError(
            "this DICOM file is not a whole-slide image, or it is truncated. Pass a file of the slide's series."
        )
    if probe.vendor != "dicom":
        return None
    from wsinorm.io.readers.dicom import open_dicom_slide

    return open_dicom_slide(probe.path, scene)


def _load_vendor_format(probe: InputProbe, scene: int | None) -> Slide | None:
    if probe.vendor is None:
        return None
    from wsinorm.io.readers.openslide import open_vendor_slide

    return open_vendor_slide(probe.path, probe.vendor, scene)


#: The loaders, in the order in which they are tried. Only the first two receive URLs. A reader that needs tifffile,
#: pydicom or OpenSlide is imported by its loader, after the format is recognized.
READERS: dict[str, SlideLoader] = {
    "ome-zarr": _load_zarr,
    "remote-tiff": _load_remote_tiff,
    "image": _load_image,
    "tiff": _load_tiff,
    "dicom": _load_dicom,
    "openslide": _load_vendor_format,
}


def open_slide(
    path: storage.PathOrUrl,
    mpp: float | None = None,
    source_mpp: float | None = None,
    icc: bool = False,
    scene: int | None = None,
) -> Slide:
    """Open a slide or an image in any supported format.

    Parameters
    ----------
    path
        A file, a Zarr or DICOM directory, or a URL.
    mpp
        The pixel size to resample to, in micrometers.
    source_mpp
        The input's pixel size in micrometers. It overrides the file's metadata.
    icc
        Whether to convert the pixels to sRGB through the file's ICC profile, if it has one.
    scene
        The number of the scan to open, from 1. It is required for a file with several scans.
    """
    normalized_path = storage.normalize_path(path)
    with prefix_errors(normalized_path):
        slide = _open_with_first_reader(_probe_input(normalized_path), scene)
        check_size(slide.size)
        if source_mpp:
            slide.info = replace(slide.info, mpp=(source_mpp, source_mpp))
        if icc and slide.icc_profile:
            from wsinorm.io.readers.icc import SrgbSlide

            slide = SrgbSlide(slide, slide.icc_profile)
        slide = resample.resample_to_mpp(slide, mpp)
        check_size(slide.size)
        return slide


def _probe_input(path: str) -> InputProbe:
    """Check that a local input is readable, and resolve a DICOM directory to the first file of its series."""
    if file_types.is_zarr(path):
        return InputProbe(path, is_zarr=True)
    if storage.is_url(path):
        return InputProbe(path)
    suffix = file_types.get_suffix(path)
    if suffix in file_types.UNSUPPORTED_SUFFIXES:
        raise UnsupportedInputError(f"wsinorm cannot read {suffix} files. {file_types.UNSUPPORTED_SUFFIXES[suffix]}")
    try:
        if os.path.isdir(path):
            path = _find_first_dicom_file(path)
        signature = storage.read_bytes(path, 0, 4)
    except FileNotFoundError:
        raise InputNotFoundError("there is no such file. Check the path.") from None
    except OSError as error:
        raise InputError(f"the input cannot be read ({error.strerror}). Fix that and rerun.") from error
    return InputProbe(path, is_tiff=signature in file_types.TIFF_SIGNATURES)


def _find_first_dicom_file(directory: str) -> str:
    dicom_series = list_dicom_series(directory)
    if len(dicom_series) != 1:
        raise UnsupportedInputError(
            f"this directory is not one slide: expected 1 DICOM series, found {len(dicom_series)}. Pass a file in it."
        )
    return dicom_series[0][0]


def _open_with_first_reader(probe: InputProbe, scene: int | None) -> Slide:
    for reader_name, load_slide in READERS.items():
        slide = load_slide(probe, scene)
        if slide is not None:
            logger.debug("opened %s with the %s reader: %s", probe.path, reader_name, slide.info)
            return slide
    raise UnsupportedInputError("this is not a slide or an image in a format that wsinorm reads, or it is truncated.")


def list_scene_sizes(path: str) -> list[Size]:
    """Return the level-0 size of each scan in a file.

    The list is empty for a format that has only one scan, and for a file that cannot be opened.
    """
    try:
        if file_types.is_zarr(path):
            return [scan.size for scan in list_zarr_scans(path)]
        if storage.get_file_name(path).lower().endswith(file_types.TIFF_SUFFIXES):
            from wsinorm.io.readers.tiff import list_tiff_scene_sizes

            return list_tiff_scene_sizes(path)
    except Exception as error:
        # One damaged file must not end the planning of a cohort. Opening it later reports the error.
        logger.debug("cannot list the scenes of %s: %s", path, error)
    return []

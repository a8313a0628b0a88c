"""The reader for plain images, which Pillow decodes entirely into memory."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import BmpImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

from wsinorm.color.pixels import Pixels, UInt8Array, convert_to_pixels
from wsinorm.errors import DamagedFileError, UnsupportedInputError
from wsinorm.io import storage
from wsinorm.io.readers.decoders import decode_jpeg_strictly
from wsinorm.io.readers.scenes import check_single_scene
from wsinorm.io.readers.slide import ArraySlide, Mpp
from wsinorm.io.readers.spacing import convert_to_micrometers, parse_mpp, parse_positive_number

ORIENTATION_TAG = 274
MAX_IMAGE_PIXELS = 10**9
#: The PNG chunks that can contain an orientation.
PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"iTXt", b"zTXt")

# Image.open would reject anything over 179 MPx, unless its limit were raised for the whole process.
_IMAGE_CLASSES = (
    PngImagePlugin.PngImageFile,
    JpegImagePlugin.JpegImageFile,
    WebPImagePlugin.WebPImageFile,
    BmpImagePlugin.BmpImageFile,
    TiffImagePlugin.TiffImageFile,
)


def open_image_header(path: str) -> ImageFile.ImageFile | None:
    """Open an image without decoding its pixels. Return None if the file is not a plain image."""
    for image_class in _IMAGE_CLASSES:
        with suppress(SyntaxError, OSError, ValueError, Image.DecompressionBombError):
            return image_class(path)
    return None


def open_image_slide(path: str, scene: int | None = None) -> ArraySlide | None:
    """Decode an image and apply its orientation. Return None if the file is not a plain image."""
    image = open_image_header(path)
    if image is None:
        return None
    with image:
        check_single_scene(scene)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise UnsupportedInputError(
                f"a plain image is read into memory and may have 1 GPx at most, got {image.width} x {image.height} px. "
                "Save it as a tiled TIFF."
            )
        try:
            decoded = _decode_image(path, image)
            orientation = _get_orientation(image)
        except (OSError, SyntaxError, ValueError, RuntimeError) as error:
            raise DamagedFileError(f"the file is truncated or damaged ({error}). Copy it again.") from error
        mpp = _get_image_mpp(image)
        slide = apply_orientation(convert_to_pixels(decoded), str(image.format).lower(), mpp, orientation)
        slide.icc_profile = image.info.get("icc_profile")
        return slide


def _get_orientation(image: Image.Image) -> object:
    if image.format == "TIFF":  # Pillow has already applied it.
        return None
    # The PNG subclass's getexif would decode the image again.
    return Image.Image.getexif(image).get(ORIENTATION_TAG)


def _get_image_mpp(image: Image.Image) -> Mpp | None:
    pixel_sizes = []
    for dpi in image.info.get("dpi", (1, 1)):
        inches_per_pixel = 1 / (parse_positive_number(dpi) or 1)
        pixel_sizes.append(convert_to_micrometers(inches_per_pixel, "inch"))
    return parse_mpp(*pixel_sizes)


def apply_orientation(pixels: Pixels, format: str, mpp: Mpp | None, orientation: object) -> ArraySlide:
    """Return `pixels` as a viewer shows them under an EXIF or TIFF `orientation`. Only 2 to 8 have an effect."""
    if orientation not in range(2, 9):
        return ArraySlide(pixels, format, mpp)
    is_transposed = orientation in (5, 6, 7, 8)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1

    def transform_array(array: UInt8Array) -> UInt8Array:
        if is_transposed:
            array = array.swapaxes(0, 1)
        return np.ascontiguousarray(array[::row_step, ::column_step])

    alpha = None if pixels.alpha is None else transform_array(pixels.alpha)
    if mpp and is_transposed:
        mpp = (mpp[1], mpp[0])
    return ArraySlide(Pixels(transform_array(pixels.rgb), alpha), format, mpp)


def _decode_image(path: str, image: ImageFile.ImageFile) -> NDArray[Any] | Image.Image:
    """Return samples of shape (height, width[, channels]), or `image` after loading it.

    Pillow would truncate 16-bit color to 8 bits, and would ignore corrupt data in a JPEG.
    """
    samples = None
    if image.format == "PNG":
        samples = _decode_png(path, image)
    elif image.format == "JPEG" and image.mode == "RGB":
        samples = decode_jpeg_strictly(storage.read_bytes(path))
    if samples is not None:
        return samples
    image.load()
    return image


def _decode_png(path: str, image: ImageFile.ImageFile) -> NDArray[Any] | None:
    """Return samples of shape (height, width[, channels]), or None if Pillow should decode the file."""
    import imagecodecs

    _, _, data_offset, raw_mode = image.tile[0]
    if ";16" in str(raw_mode):
        return imagecodecs.png_decode(storage.read_bytes(path))
    if raw_mode != "RGB" or "transparency" in image.info:
        return None
    content = storage.read_bytes(path)
    # Pillow takes twice as long, but only it finds the metadata that follows the pixel data.
    if any(content.find(chunk_type, data_offset) >= 0 for chunk_type in PNG_METADATA_CHUNKS):
        return None
    return imagecodecs.png_decode(content)

"""The demo: normalize one slide, and draw it before and after."""

import io
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageDraw, PngImagePlugin

from wsinorm.color.pixels import Pixels
from wsinorm.engine.cohort import write_cohort
from wsinorm.engine.fit import compute_thumbnail_and_masks
from wsinorm.engine.options import Options
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.io import storage
from wsinorm.io.file_types import get_slide_stem
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.writers.formats import find_unowned_path
from wsinorm.io.writers.overwrite_policy import InputPaths, check_overwrite, create_content_check, prepare_output_file
from wsinorm.methods.phantom import draw_phantom
from wsinorm.sampling.regions import select_preview_regions

#: A faded, brownish hematoxylin and an orange eosin, on a yellowed background.
SYNTHETIC_STAINS = ((0.52, 0.72, 0.46), (0.05, 0.88, 0.47))
SYNTHETIC_BACKGROUND = (240, 233, 214)
SYNTHETIC_MPP = 0.5
MICROMETERS_PER_CENTIMETER = 1e4

# The layout of the comparison image, in pixels.
PANEL_SIZE = 400
PANEL_GAP = 10
CAPTION_HEIGHT = 32

#: A PNG whose first bytes contain this text chunk was written by the demo, which may therefore replace it.
PNG_SOFTWARE_CHUNK = b"Software\0wsinorm"
PNG_HEADER_LENGTH = 100


def run_demo(slide: str | None, output_directory: str, *, overwrite: bool, progress: bool) -> Path | None:
    """Normalize `slide`, or else a synthetic one, and return the path of the comparison image.

    Return None if the slide fails. The engine has then logged the error.
    """
    directory = Path(output_directory)
    if slide:
        source_path = Path(slide)
    else:
        source_path = directory / "synthetic.tiff"
        if not storage.exists(source_path):
            _write_synthetic_slide(source_path)
    stem = get_slide_stem(str(source_path.resolve()))
    output_path = directory / f"{stem}.zarr"
    image_path = directory / f"{stem}-before-after.png"

    if overwrite:  # The user has named only the directory, so this must not replace a file that is not an output.
        check_overwrite(storage.normalize_path(output_path), True, ownership_check=find_unowned_path)
    ownership_check = create_content_check(lambda header: PNG_SOFTWARE_CHUNK in header, PNG_HEADER_LENGTH)
    prepare_output_file(image_path, True, InputPaths(source_path), ownership_check)

    options = Options(overwrite=overwrite, progress=progress)
    outcomes = write_cohort(Normalizer.from_options(), source_path, output_path, options)
    if outcomes[0].cause:
        return None
    comparison = _draw_panels(_read_panels(source_path, output_path))
    storage.write_bytes(image_path, _encode_png(comparison))
    return image_path


def _write_synthetic_slide(path: Path) -> None:
    rgb = draw_phantom((2048, 2048), SYNTHETIC_STAINS, background=SYNTHETIC_BACKGROUND, strength=0.75).image
    pixels_per_centimeter = MICROMETERS_PER_CENTIMETER / SYNTHETIC_MPP
    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer,
        rgb,
        tile=(256, 256),
        compression="zlib",
        resolution=(pixels_per_centimeter, pixels_per_centimeter),
        resolutionunit="centimeter",
    )
    storage.write_bytes(prepare_output_file(path, False, InputPaths()), buffer.getvalue())


def _read_panels(source_path: Path, output_path: Path) -> dict[str, Pixels]:
    """Return the thumbnail and one full-resolution region of both slides, by caption."""
    source = open_slide(source_path)
    output = open_slide(output_path)
    source_thumbnail, masks = compute_thumbnail_and_masks(source)
    output_thumbnail, _ = compute_thumbnail_and_masks(output)
    [detail_region] = select_preview_regions(masks, source.size, PANEL_SIZE, 1)
    return {
        "Whole slide, before": source_thumbnail,
        "Whole slide, after": output_thumbnail,
        "Detail, before": source.read(detail_region),
        "Detail, after": output.read(detail_region),
    }


def _draw_panels(pixels_by_caption: dict[str, Pixels]) -> Image.Image:
    """Draw the panels in one row, each centered beneath its caption."""
    stride = PANEL_SIZE + PANEL_GAP
    canvas = Image.new("RGB", (len(pixels_by_caption) * stride + PANEL_GAP, stride + CAPTION_HEIGHT), "white")
    for column, (caption, pixels) in enumerate(pixels_by_caption.items()):
        panel = Image.fromarray(np.ascontiguousarray(pixels.composite_over((255, 255, 255))))
        panel.thumbnail((PANEL_SIZE, PANEL_SIZE))
        column_x = PANEL_GAP + column * stride
        panel_x = column_x + (PANEL_SIZE - panel.width) // 2
        panel_y = CAPTION_HEIGHT + (PANEL_SIZE - panel.height) // 2
        canvas.paste(panel, (panel_x, panel_y))
        ImageDraw.Draw(canvas).text((column_x, 6), caption, "black", font_size=18)
    return canvas


def _encode_png(image: Image.Image) -> bytes:
    text_chunks = PngImagePlugin.PngInfo()
    text_chunks.add_text("Software", "wsinorm")
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=text_chunks)
    return buffer.getvalue()

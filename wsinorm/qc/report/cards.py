"""Cards: the template data for one output's section of the report."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from wsinorm._utils.geometry import Region, Size
from wsinorm._utils.html import encode_data_url
from wsinorm.color.pixels import UInt8Array
from wsinorm.engine.output_metadata import parse_stain_set
from wsinorm.io.writers import formats
from wsinorm.io.writers.layout import RGB
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.qc.html.plots import LinearScale
from wsinorm.qc.report.entries import ReportEntry, record_read_errors
from wsinorm.qc.report.previews import Comparison, OutputPreviews, fit_within, get_image_size, resize_image
from wsinorm.qc.report.stains import StainRow, create_stain_rows, render_hue_wheel

THUMBNAIL_SIZE = 88


class PreviewSizes(NamedTuple):
    """The images on a card. Sizes are the longer side, in pixels."""

    overview_size: int
    crop_size: int
    crop_count: int


DETAILED_SIZES = PreviewSizes(overview_size=512, crop_size=256, crop_count=3)
COMPACT_SIZES = PreviewSizes(overview_size=144, crop_size=112, crop_count=1)


class InlineImage(NamedTuple):
    """An image that is embedded in the page."""

    label: str
    data_url: str
    size: Size


class ScaleBar(NamedTuple):
    """A round length, and its fraction of the image's width."""

    label: str
    width_fraction: float


class RegionView(NamedTuple):
    """One region, before and after."""

    title: str
    images: list[InlineImage]
    scale_bar: ScaleBar | None
    #: For the overview, the (x, y) center of each crop, as fractions of the width and the height.
    crop_markers: list[tuple[float, float]]


@dataclass
class Card:
    """Everything that the page shows of one output. An unreadable output has only its entry."""

    entry: ReportEntry
    is_detailed: bool = False
    subtitle: str = ""
    thumbnails: list[InlineImage] = field(default_factory=list)
    views: list[RegionView] = field(default_factory=list)
    hue_wheel: str = ""
    stain_rows: list[StainRow] = field(default_factory=list)
    statistics: dict[str, str] = field(default_factory=dict)


def create_card(entry: ReportEntry, is_detailed: bool) -> Card:
    """Read the output's previews, and return its card. A read error is added to `entry.issues`."""
    if entry.has_pixels:
        with record_read_errors(entry):
            metadata = formats.load_output_metadata(entry.path)
            if metadata:
                return _create_card_with_previews(entry, metadata, is_detailed)
    return Card(entry)


def _create_card_with_previews(entry: ReportEntry, metadata: OutputMetadata, is_detailed: bool) -> Card:
    sizes = DETAILED_SIZES if is_detailed else COMPACT_SIZES
    previews = OutputPreviews(entry.path, metadata)
    overview = previews.read_overview(sizes.overview_size)
    crops = previews.read_crops(sizes.crop_count, sizes.crop_size)
    card = Card(
        entry,
        is_detailed,
        subtitle=_format_subtitle(metadata),
        thumbnails=_create_thumbnails(overview, metadata),
        views=_create_views(overview, crops, metadata),
        statistics=_format_statistics(metadata),
    )
    if metadata.source and entry.stain_set:
        source = Profile.from_dict(metadata.source)
        reference = Profile.from_dict(metadata.reference) if metadata.reference else None
        card.hue_wheel = render_hue_wheel(source, reference if is_detailed else None)
        card.stain_rows = create_stain_rows(source, reference, metadata.diagnosis.get("gains"))
    return card


def _create_thumbnails(overview: Comparison, metadata: OutputMetadata) -> list[InlineImage]:
    """Return the first two images of `overview`, downsampled for the contact sheet."""
    size = fit_within(get_image_size(overview.after[0]), THUMBNAIL_SIZE)
    labeled_images = _label_images(overview, metadata)[:2]
    return [_encode_image(label, resize_image(rgb, size)) for label, rgb in labeled_images]


def _create_views(
    overview: Comparison, crops: list[tuple[Region, Comparison]], metadata: OutputMetadata
) -> list[RegionView]:
    layout = metadata.layout

    def create_view(
        title: str, comparison: Comparison, region: Region, markers: list[tuple[float, float]]
    ) -> RegionView:
        images = [_encode_image(label, rgb) for label, rgb in _label_images(comparison, metadata)]
        scale_bar = _create_scale_bar(region.width * layout.mpp[0]) if layout.mpp else None
        return RegionView(title, images, scale_bar, markers)

    crop_markers = []
    for region, _ in crops:
        center_x = region.x + region.width / 2
        center_y = region.y + region.height / 2
        crop_markers.append((center_x / layout.size.width, center_y / layout.size.height))
    views = [create_view("Overview", overview, layout.size.region, crop_markers)]
    for number, (region, comparison) in enumerate(crops, 1):
        views.append(create_view(f"Crop {number}, at x {region.x}, y {region.y}", comparison, region, []))
    return views


def _label_images(comparison: Comparison, metadata: OutputMetadata) -> list[tuple[str, UInt8Array]]:
    pixel_format = metadata.layout.samples
    labels = ["After"] if pixel_format == RGB else [channel.name.capitalize() for channel in pixel_format.channels]
    labeled_images = list(zip(labels, comparison.after, strict=True))
    if comparison.before is not None:
        labeled_images.insert(0, ("Before", comparison.before))
    return labeled_images


def _encode_image(label: str, rgb: UInt8Array) -> InlineImage:
    return InlineImage(label, encode_data_url(np.ascontiguousarray(rgb)), get_image_size(rgb))


def _create_scale_bar(width_micrometers: float) -> ScaleBar:
    ticks = LinearScale(0, width_micrometers, 0, 1).compute_ticks(max_interval_count=7)
    length = ticks[1]  # The first tick after 0.
    label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    return ScaleBar(label, length / width_micrometers)


def _format_subtitle(metadata: OutputMetadata) -> str:
    layout = metadata.layout
    task = metadata.job["task"]
    settings = metadata.job["settings"]
    method = "a trained model" if "model" in settings else settings.get("method")
    parts = []
    if metadata.input_name:
        parts.append(f"From {metadata.input_name}")
    parts.append(f"{layout.size.width:,} \N{MULTIPLICATION SIGN} {layout.size.height:,} px")
    if layout.mpp:
        parts.append(f"{layout.mpp[0]:.3g} µm/px")
    if method == IDENTITY_METHOD:
        parts.append("not normalized (method none)")
    else:
        parts.append(f"{task} with {method}" if method else task)
    stain_set = parse_stain_set(metadata)
    if stain_set:
        parts.append(f"recognized as {stain_set}" if metadata.is_recognized else f"stains {stain_set}")
    return " · ".join(parts)


def _format_statistics(metadata: OutputMetadata) -> dict[str, str]:
    # With a shared fit, the diagnostics describe the slide that was fitted, which may be another one.
    is_shared_fit = bool(metadata.job["source"])
    diagnostics = (
        {} if is_shared_fit or metadata.job["settings"].get("method") == IDENTITY_METHOD else metadata.diagnosis
    )
    fractions = {
        "Tissue": diagnostics.get("tissue_share"),
        "Excluded from the fit": diagnostics.get("masked_share"),
        "Tissue clipped": diagnostics.get("clipped_share"),
    }
    counts = metadata.total_counts
    if counts.get("classified_pixels") and "epithelium_pixels" in counts:
        fractions["Epithelium, of the tissue"] = counts["epithelium_pixels"] / counts["classified_pixels"]
    statistics = {name: f"{fraction:.0%}" for name, fraction in fractions.items() if fraction is not None}
    if is_shared_fit:
        statistics["One fit for several inputs"] = "Shared"
    return statistics

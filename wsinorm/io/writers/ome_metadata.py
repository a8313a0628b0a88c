"""OME metadata: OME-XML for Zarr and TIFF outputs, and the JSON documents of OME-NGFF.

OME-NGFF 0.4 is written on Zarr format 2, and 0.5 on Zarr format 3 with shards. The documents are built directly:
zarr and tifffile serialize them differently from existing outputs, and importing zarr would slow every start.
"""

from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from wsinorm.io.writers.layout import RGB, Layout, get_chunks_per_axis

#: Blosc's default for this compression level, 32 KiB, is a quarter slower and no smaller.
BLOSC_BLOCK_BYTES = 1 << 20
_OME_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_SUBGROUP_PREFIXES = ("OME/", "wsinorm/")


def build_ome_xml(layout: Layout, in_tiff: bool = False) -> bytes:
    """Return the OME-XML that gives a reader the channels, the pixel size and the objective.

    In a Zarr output each channel is listed by name, as QuPath requires. In a TIFF, RGB is one channel of three samples.
    """
    root = Element("OME", xmlns=_OME_NAMESPACE)
    if layout.objective_power:
        instrument = SubElement(root, "Instrument", ID="Instrument:0")
        SubElement(instrument, "Objective", ID="Objective:0", NominalMagnification=str(layout.objective_power))
    image = SubElement(root, "Image", ID="Image:0")
    if layout.objective_power:
        SubElement(image, "InstrumentRef", ID="Instrument:0")
        SubElement(image, "ObjectiveSettings", ID="Objective:0")

    pixels = SubElement(image, "Pixels", _build_pixels_attributes(layout), ID="Pixels:0")
    if in_tiff and layout.samples == RGB:
        pixels.set("Interleaved", "true")
        SubElement(pixels, "Channel", ID="Channel:0:0", SamplesPerPixel="3")
    else:
        for index, (name, color) in enumerate(layout.samples.channels):
            rgba = int.from_bytes(bytes.fromhex(color + "FF"), signed=True)
            SubElement(pixels, "Channel", ID=f"Channel:0:{index}", Name=name, Color=str(rgba), SamplesPerPixel="1")

    if in_tiff:
        SubElement(pixels, "TiffData", IFD="0", PlaneCount="1")
        return tostring(root, "us-ascii", xml_declaration=False)
    SubElement(pixels, "MetadataOnly")
    return tostring(root, "utf-8", xml_declaration=True)


def _build_pixels_attributes(layout: Layout) -> dict[str, str]:
    attributes = {
        "SizeX": str(layout.size.width),
        "SizeY": str(layout.size.height),
        "SizeC": str(len(layout.samples.channels)),
        "SizeZ": "1",
        "SizeT": "1",
        "Type": layout.samples.dtype.replace("float32", "float"),
        "DimensionOrder": "XYZCT",
    }
    if layout.mpp:
        attributes["PhysicalSizeX"] = str(layout.mpp[0])
        attributes["PhysicalSizeY"] = str(layout.mpp[1])
    return attributes


def get_blosc_settings(layout: Layout) -> dict[str, Any]:
    """Return the arguments of `numcodecs.Blosc`. Byte shuffling is on for data types wider than one byte."""
    shuffle = 1 if np.dtype(layout.samples.dtype).itemsize > 1 else 0
    return {"cname": "zstd", "clevel": 1, "shuffle": shuffle, "blocksize": BLOSC_BLOCK_BYTES}


def get_image_document_name(ngff_version: str) -> str:
    """Return the name of the file that makes a directory an OME-Zarr image. It is written last, and deleted first."""
    return ".zattrs" if ngff_version == "0.4" else "zarr.json"


def build_ngff_documents(layout: Layout, ngff_version: str) -> dict[str, dict[str, Any]]:
    """Return every JSON document of a Zarr output, by relative path. The image document is last."""
    documents = {}
    if ngff_version == "0.4":
        for level in range(layout.level_count):
            documents[f"{level}/.zarray"] = _build_v2_array_document(layout, level)
        for prefix in ("", *_SUBGROUP_PREFIXES):
            documents[f"{prefix}.zgroup"] = {"zarr_format": 2}
    else:
        for level in range(layout.level_count):
            documents[f"{level}/zarr.json"] = _build_v3_array_document(layout, level)
        for prefix in _SUBGROUP_PREFIXES:
            documents[f"{prefix}zarr.json"] = {"zarr_format": 3, "node_type": "group"}
    documents[get_image_document_name(ngff_version)] = _build_image_document(layout, ngff_version)
    return documents


def _build_image_document(layout: Layout, ngff_version: str) -> dict[str, Any]:
    multiscale = _build_multiscale(layout)
    omero = _build_omero(layout)
    version_field = {"version": ngff_version}
    if ngff_version == "0.4":
        return {"multiscales": [version_field | multiscale], "omero": version_field | omero}
    attributes = {"ome": {"version": ngff_version, "multiscales": [multiscale], "omero": omero}}
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def _build_multiscale(layout: Layout) -> dict[str, Any]:
    unit = {"unit": "micrometer"} if layout.mpp else {}
    axes = [
        {"name": "c", "type": "channel"},
        {"name": "y", "type": "space", **unit},
        {"name": "x", "type": "space", **unit},
    ]
    x_mpp, y_mpp = layout.mpp or (1.0, 1.0)
    datasets = []
    for level in range(layout.level_count):
        factor = 2**level
        # Averaging moves a pixel's center to the middle of its source pixels.
        offset = (factor - 1) / 2
        transformations = [
            {"type": "scale", "scale": [1.0, y_mpp * factor, x_mpp * factor]},
            {"type": "translation", "translation": [0.0, y_mpp * offset, x_mpp * offset]},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": transformations})

    metadata: dict[str, Any] = {"method": "2 x 2 mean", "objective_power": layout.objective_power}
    if layout.bounds != layout.size.region:
        metadata["scanned_bounds"] = list(layout.bounds)
    return {"name": "image", "axes": axes, "datasets": datasets, "type": "mean", "metadata": metadata}


def _build_omero(layout: Layout) -> dict[str, Any]:
    """Return the display settings."""
    window = {"min": 0, "max": layout.samples.top, "start": 0, "end": layout.samples.top}
    channels = [
        {"label": name, "color": color, "active": True, "window": window} for name, color in layout.samples.channels
    ]
    return {"channels": channels, "rdefs": {"model": "color", "defaultT": 0, "defaultZ": 0}}


def _build_v2_array_document(layout: Layout, level: int) -> dict[str, Any]:
    channel_count = len(layout.samples.channels)
    width, height = layout.level_sizes[level]
    return {
        "zarr_format": 2,
        "shape": [channel_count, height, width],
        "chunks": [channel_count, layout.chunk_side, layout.chunk_side],
        "dtype": np.dtype(layout.samples.dtype).str,
        "fill_value": layout.samples.fill,
        "order": "C",
        "filters": None,
        "compressor": {"id": "blosc", **get_blosc_settings(layout)},
        "dimension_separator": "/",
    }


def _build_v3_array_document(layout: Layout, level: int) -> dict[str, Any]:
    channel_count = len(layout.samples.channels)
    width, height = layout.level_sizes[level]
    shard_size = layout.chunk_side * get_chunks_per_axis(level)

    blosc_settings = get_blosc_settings(layout)
    blosc_settings["shuffle"] = "shuffle" if blosc_settings["shuffle"] else "noshuffle"
    blosc_settings["typesize"] = np.dtype(layout.samples.dtype).itemsize
    bytes_codec = {"name": "bytes", "configuration": {"endian": "little"}}
    sharding = {
        "chunk_shape": [channel_count, layout.chunk_side, layout.chunk_side],
        "codecs": [bytes_codec, {"name": "blosc", "configuration": blosc_settings}],
        "index_codecs": [bytes_codec, {"name": "crc32c"}],
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [channel_count, height, width],
        "data_type": layout.samples.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [channel_count, shard_size, shard_size]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": layout.samples.fill,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "dimension_names": ["c", "y", "x"],
    }

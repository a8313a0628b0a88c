"""The command `wsinorm info`."""

import argparse
import json
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from wsinorm.errors import DamagedFileError, to_cli_text
from wsinorm.io import storage

if TYPE_CHECKING:
    from wsinorm.engine.output_state import OutputState
    from wsinorm.io.writers.metadata import OutputMetadata
    from wsinorm.methods.profile import Profile

#: JSON fields, in the order in which they are printed.
type Description = dict[str, Any]

NAME_COLUMN_WIDTH = 20
MODEL_SIGNATURE_LENGTH = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("path", metavar="PATH", help="a slide, an image, a profile, a model or an output")
    parser.add_argument("--scene", type=int, metavar="N", help="this scan of a file that holds several, from 1")
    parser.add_argument("--json", action="store_true", help="print the description as JSON")


def run(args: argparse.Namespace) -> int:
    """Print the description of a file, and return the exit status."""
    description = describe_path(args.path, args.scene)
    if args.scene and description["kind"] != "slide":
        args.usage_error("--scene applies only to a slide")
    if args.json:
        print(json.dumps(description))
        return 0
    continuation_indent = " " * (NAME_COLUMN_WIDTH + 1)
    for name, value in description.items():
        label = name.replace("_", " ").ljust(NAME_COLUMN_WIDTH)
        lines = _format_flags(value) if name == "flags" else [_format_value(name, value)]
        print(label, f"\n{continuation_indent}".join(lines) or "none")
    return 0


def _format_flags(flags: list[str]) -> list[str]:
    from wsinorm.methods.profile import FLAG_DESCRIPTIONS

    return [f"{flag}: {to_cli_text(FLAG_DESCRIPTIONS[flag])}" for flag in flags]


def _format_value(name: str, value: Any) -> str:
    if value is None:
        return "unknown"
    if name in ("levels", "scenes"):
        return ", ".join(map(_format_dimensions, value)) + " px"
    if name == "size":
        return f"{_format_dimensions(value)} px"
    if name == "mpp":
        return f"{_format_dimensions(value)} um/px"
    if name == "scanned":
        x, y, width, height = value
        return f"{width} x {height} px, at an offset of x = {x}, y = {y}"
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items() if item is not None)
    return str(value)


def _format_dimensions(dimensions: tuple[float, float]) -> str:
    width, height = dimensions
    return f"{width:g} x {height:g}"


def describe_path(path: str, scene: int | None) -> Description:
    """Describe the profile, model, output or slide at `path`. The field "kind" says which it is."""
    from wsinorm.engine.output_state import OutputStatus
    from wsinorm.engine.profile_resolver import load_stored_profile
    from wsinorm.engine.summary import SummaryIndex
    from wsinorm.io import model_io

    profile = load_stored_profile(path)
    if profile:
        return {"kind": "profile", **_describe_stains(profile), **profile.diagnostics, "flags": profile.flags}

    path = storage.normalize_path(path)
    if os.path.isfile(path) and model_io.is_model_file(storage.read_bytes(path, 0, MODEL_SIGNATURE_LENGTH)):
        model = model_io.load_model(path)
        scalar_fields = {name: value for name, value in model.header.items() if not isinstance(value, dict | list)}
        return {"kind": f"model ({model.kind})", **scalar_fields}

    state = SummaryIndex().get_state(path)
    if state.metadata:
        return _describe_output(state, state.metadata)
    if state.status == OutputStatus.DAMAGED:
        raise DamagedFileError(state.reason)
    if state.status == OutputStatus.PARTIAL and state.staged_metadata:
        return _describe_output(state, state.staged_metadata)
    return _describe_slide(path, scene)


def _describe_slide(path: str, scene: int | None) -> Description:
    from wsinorm.io.readers.registry import list_scene_sizes, open_slide

    scene_sizes = list_scene_sizes(path)
    if len(scene_sizes) > 1 and not scene:
        return {"kind": "several scenes", "scenes": scene_sizes}
    slide = open_slide(path, scene=scene)
    info_fields = {name: value for name, value in asdict(slide.info).items() if value or name == "mpp"}
    return {"kind": "slide", "size": slide.size, **info_fields, "icc_profile": slide.icc_profile is not None}


def _describe_output(state: OutputState, metadata: OutputMetadata) -> Description:
    from wsinorm.engine.output_metadata import parse_source_profile
    from wsinorm.engine.output_state import OutputStatus
    from wsinorm.io.writers.formats import PYRAMID_FORMATS

    layout = metadata.layout
    is_complete = state.metadata is not None and metadata.complete
    is_pyramid = metadata.encoding.format in PYRAMID_FORMATS
    block_count = sum(len(stage) for stage in layout.get_stages()) if is_pyramid else 1

    description: Description = {"kind": "output", "status": "complete" if is_complete else "unfinished"}
    if state.status == OutputStatus.OUTDATED:
        description["outdated"] = to_cli_text(state.remedy)
    description |= {
        "blocks": f"{len(metadata.blocks)} of {block_count}",
        "task": metadata.job["task"],
        "input": metadata.input_label,
        "size": layout.size,
        "levels": list(layout.level_sizes.values()),
        "mpp": layout.mpp,
        "objective_power": layout.objective_power,
    }
    if layout.bounds != layout.size.region:
        description["scanned"] = layout.bounds
    if metadata.encoding.step:
        description["jpeg_step"] = metadata.encoding.step
    description["settings"] = metadata.job["settings"]
    source = parse_source_profile(metadata)
    if source:
        description |= _describe_stains(source)
    if metadata.is_recognized:
        description["recognized"] = True
    description.update(metadata.total_counts)
    description.update(metadata.diagnosis)
    description["seconds"] = round(metadata.seconds, 2)
    description["written_by"] = f"wsinorm {metadata.written_by}"
    return description


def _describe_stains(profile: Profile) -> Description:
    from wsinorm.engine.auto_stains import get_fitted_stain_set
    from wsinorm.methods.settings import OTHER_STAINS

    description: Description = {"method": profile.method}
    stain_set = get_fitted_stain_set(profile)
    if stain_set is None:
        return description
    description["stain_set"] = stain_set
    if stain_set != OTHER_STAINS:
        description["stains"] = dict(zip(profile.stain_names, profile.stains.round(3).tolist(), strict=True))
    return description | {"glass": profile.white.tolist()}

"""Extract a pretrained encoder's features from slides, for multiple-instance learning.

    python pipelines/features.py slides/ features/ --reference ref.svs --encoder hf-hub:MahmoodLab/UNI

Each slide gets NAME.h5, with `features` (n, d) and `coords` (n, 2) as CLAM and TRIDENT write them. A slide is skipped
if its file was made from the same content with the same settings. An outdated file is replaced or, if its slide fails
or is gone, renamed to NAME.h5.stale. It needs the extras `torch` and `encoder`.
"""

import argparse
import json
import sys
from pathlib import Path

import h5py
import torch
from torch.utils.data import DataLoader

import wsinorm
from wsinorm.engine.profile_cache import check_inspection_directory
from wsinorm.io.identity import identify_input
from wsinorm.learned.encoders import load_encoder
from wsinorm.torch import Normalize, Patches

PROVENANCE_ATTRIBUTE = "wsinorm_provenance"
SUFFIXES = (".svs", ".tif", ".tiff", ".ndpi", ".mrxs", ".scn", ".bif", ".zarr")


@torch.inference_mode()
def extract_features(dataset, encoder, worker_count):
    """Return the features, (n, d), and the level-0 corners, (n, 2), of all patches."""
    features = []
    coords = []
    for batch in DataLoader(dataset, batch_size=64, num_workers=worker_count):
        images = encoder.preprocess_images(batch["image"].permute(0, 2, 3, 1).numpy())
        features.append(encoder.network(images).cpu())
        coords.append(batch["xy"])
    return torch.cat(features).numpy(), torch.cat(coords).numpy()


def read_provenance(path):
    """Return what `path` was made from: {} if version 0.2.0 wrote it, and None if this script did not write it."""
    try:
        with h5py.File(path) as file:
            attributes = dict(file["features"].attrs)
    except OSError, KeyError:
        return None
    if PROVENANCE_ATTRIBUTE in attributes:
        return json.loads(attributes[PROVENANCE_ATTRIBUTE])
    return {} if attributes.keys() == {"encoder"} else None


def mark_stale(path):
    stale_path = path.replace(path.with_name(f"{path.name}.stale"))
    print(f"{path}: outdated, renamed to {stale_path.name}", file=sys.stderr)


def update_features(slide, output_path, encoder, args):
    """Write `output_path` unless it is up to date. Return the settings that it records."""
    stored_provenance = read_provenance(output_path)
    if stored_provenance is None and output_path.exists():
        raise wsinorm.OverwriteError(f"{output_path}: it is damaged, or another program wrote it. Move or delete it.")
    slide_digest = identify_input(str(slide), full=True).digest
    dataset = Patches(
        [slide], args.size, args.mpp, args.reference, sources=args.profiles, method=args.method, stains=args.stains
    )
    if not len(dataset):
        raise wsinorm.InputError(f"{slide}: it has no patch of tissue.")
    settings = {
        "version": wsinorm.__version__,
        "reference": dataset.reference.digest,
        "encoder": encoder.cache_key,
        "size": args.size,
        "mpp": args.mpp,
    }
    provenance = {"slide": slide_digest, "source": dataset.profiles[0].digest, "settings": settings}
    if provenance == stored_provenance:
        return settings

    features, coords = extract_features(dataset, encoder, args.workers)
    with wsinorm.open(slide, method="none") as source_slide:
        level0_patch_size = round(args.size * args.mpp / float(source_slide.properties["openslide.mpp-x"]))
        width, height = source_slide.dimensions
    partial_path = output_path.with_suffix(".partial")
    with h5py.File(partial_path, "w") as file:
        file["features"] = features
        file["features"].attrs.update({"encoder": args.encoder, PROVENANCE_ATTRIBUTE: json.dumps(provenance)})
        file["coords"] = coords
        file["coords"].attrs.update(
            patch_size=args.size, patch_size_level0=level0_patch_size, level0_width=width, level0_height=height
        )
    partial_path.replace(output_path)
    print(f"{output_path}: {len(dataset):,} patches")
    return settings


def update_directory(slides, encoder, args):
    """Update the file of every slide, mark the remaining outdated files, and return the number of failed slides."""
    args.out.mkdir(parents=True, exist_ok=True)
    settings_by_path = {}
    failed_paths = set()
    for slide in slides:
        output_path = args.out / f"{slide.stem}.h5"
        try:
            settings_by_path[output_path] = update_features(slide, output_path, encoder, args)
        except wsinorm.WsinormError as error:
            failed_paths.add(output_path)
            print(error, file=sys.stderr)

    # A slide from another input directory keeps its file, if the settings are those of this run.
    for path in sorted(set(args.out.glob("*.h5")) - settings_by_path.keys()):
        provenance = read_provenance(path)
        if provenance is None:
            continue
        has_other_settings = settings_by_path and provenance.get("settings") not in settings_by_path.values()
        if path in failed_paths or has_other_settings:
            mark_stale(path)
    return len(failed_paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--reference", help="a slide or a profile (default: the built-in one)")
    parser.add_argument("--method", help="as for `wsinorm normalize`; none gives the features of the source's pixels")
    parser.add_argument("--stains", help="as for `wsinorm normalize`; auto recognizes each slide")
    parser.add_argument("--profiles", help="the output directory of `wsinorm inspect`, to reuse its profiles")
    parser.add_argument("--encoder", default="resnet50.a1_in1k", help="a timm model name")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--mpp", type=float, default=0.5)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    slides = sorted(path for path in args.slides.iterdir() if path.suffix.lower() in SUFFIXES)
    if not slides or len({path.stem for path in slides}) < len(slides):
        parser.error(f"{args.slides} must contain at least one slide, and no two with the same stem")
    try:
        # A mistyped option would otherwise fail every slide, and mark every file as stale.
        Normalize(args.reference, args.method, stains=args.stains)
        if args.profiles:
            check_inspection_directory(args.profiles)
        encoder = load_encoder(args.encoder)
    except wsinorm.WsinormError as error:
        parser.error(str(error))
    if args.size < 1 or not args.mpp > 0:
        parser.error(f"--size and --mpp must be positive, got {args.size} and {args.mpp}")
    return 1 if update_directory(slides, encoder, args) else 0


if __name__ == "__main__":
    sys.exit(main())

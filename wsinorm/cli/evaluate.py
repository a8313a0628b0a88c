"""The command `wsinorm evaluate`."""

import argparse
import logging
import os
from functools import partial

from wsinorm.cli.logging_options import get_tqdm_disable
from wsinorm.errors import to_cli_text
from wsinorm.io import storage

logger = logging.getLogger(__name__)

DEFAULT_METHODS = "rfcc,reinhard,macenko,vahadane,khan"
MAX_THREAD_COUNT = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument("images", nargs="+", metavar="IMAGES", help="images, slides or directories of them")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the directory for index.html and the CSV files"
    )
    parser.add_argument(
        "--methods",
        default=DEFAULT_METHODS,
        metavar="A,B,C",
        help="the first is tested against the others; 'all' is every method (default: %(default)s)",
    )
    parser.add_argument(
        "--masks", metavar="DIR", help="masks named as the images: 0 is unlabeled, and each other value a class"
    )
    parser.add_argument(
        "--groups", metavar="CSV", help="columns image and group, for images stained alike (default: by directory)"
    )
    parser.add_argument(
        "--group-column", metavar="NAME", help="the column that holds the group (default: group, or else patient)"
    )
    parser.add_argument(
        "--encoder",
        metavar="NAME",
        help="also measure the effect on this pretrained timm encoder, such as resnet18.a1_in1k",
    )
    parser.add_argument(
        "--reference", help="an image, a slide or a built-in name; a profile applies only to its own method"
    )
    parser.add_argument("--stains", help="he, hdab, hed, pas, other, 2, 3 or vectors: one for all images")
    parser.add_argument("--compatible", action="store_true", default=None, help="behave as TIAToolbox does")
    parser.add_argument("--overwrite", action="store_true", help="replace a previous comparison in OUT")


def run(args: argparse.Namespace) -> int:
    """Compare the methods, and write and print the results. Return 1 if any image was excluded."""
    # Each core processes its own image. PyTorch reads this variable at import.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from tqdm import tqdm

    from wsinorm.evaluate.comparison import create_method_runner, run_study
    from wsinorm.evaluate.features import FeatureExtractor
    from wsinorm.evaluate.output import TABLE_FILE_NAMES, format_summary_table, write_study
    from wsinorm.executors.base import count_available_cores
    from wsinorm.io.dataset import find_samples
    from wsinorm.io.writers.html_output import INDEX_PAGE_NAME, check_html_directory
    from wsinorm.io.writers.overwrite_policy import InputPaths

    output_directory = storage.normalize_path(args.output)
    input_paths = InputPaths(args.images, args.masks, args.groups, args.reference)
    check_html_directory(output_directory, TABLE_FILE_NAMES, args.overwrite, input_paths)
    method_runners = {
        name: create_method_runner(name, args.reference, stains=args.stains, compatible=args.compatible)
        for name in _parse_method_names(args.methods)
    }
    samples = find_samples(args.images, args.masks, args.groups, args.group_column)
    unmasked_names = [sample.name for sample in samples if not sample.mask]
    if args.masks and unmasked_names:
        logger.warning("No mask for %d of the images, such as %s.", len(unmasked_names), unmasked_names[0])

    extractor = FeatureExtractor(args.encoder, f"{output_directory}/.features") if args.encoder else None
    show_progress = partial(tqdm, total=len(samples), unit="image", leave=False, disable=get_tqdm_disable(args))
    thread_count = min(count_available_cores(), MAX_THREAD_COUNT)
    study = run_study(samples, method_runners, show_progress, extractor, thread_count)

    reference_name = os.path.basename(args.reference.rstrip("/")) if args.reference else "built in"
    write_study(study, output_directory, reference_name, args.overwrite)
    for message in study.left_out:
        logger.warning("Left out: %s", message)
    for line in [*format_summary_table(study), *study.verdicts]:
        print(to_cli_text(line))
    print(f"{output_directory}/{INDEX_PAGE_NAME}")
    return 1 if study.left_out else 0


def _parse_method_names(text: str) -> list[str]:
    """Return the distinct methods of --methods, with "all" expanded and the identity method included."""
    from wsinorm.methods import METHODS
    from wsinorm.methods.registry import IDENTITY_METHOD

    requested_names = text.replace(",", " ").lower().split() or DEFAULT_METHODS.split(",")
    names: list[str] = []
    for name in requested_names:
        names.extend(METHODS if name == "all" else [name])
    names.append(IDENTITY_METHOD)
    return list(dict.fromkeys(names))

"""The commands `wsinorm classify train` and `wsinorm classify apply`."""

import argparse
import json
import os
from collections.abc import Callable

from wsinorm.cli import run_options
from wsinorm.cli.logging_options import add_logging_arguments, get_tqdm_disable
from wsinorm.errors import MissingDependencyError
from wsinorm.io import storage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommands and their arguments."""
    subparsers = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions = [
        ("train", "learn from images and their masks", _add_train_arguments),
        ("apply", "map the probability of epithelium, and measure its fraction of the tissue", _add_apply_arguments),
    ]
    for name, summary, add_action_arguments in actions:
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        subparser.set_defaults(usage_error=subparser.error)
        add_action_arguments(subparser)
        add_logging_arguments(subparser)


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parse_mpp = _create_range_parser(float, 0.01, 20)
    parser.add_argument("images", metavar="IMAGES", help="a directory of H&E images")
    parser.add_argument(
        "masks", metavar="MASKS", help="a directory of masks with the images' stems: 0 is stroma, the rest epithelium"
    )
    parser.add_argument("-o", "--output", required=True, metavar="MODEL", help="the file to write")
    parser.add_argument(
        "--classifier",
        choices=["superpixel", "patch", "cnn", "encoder"],
        default="superpixel",
        help="(default: %(default)s)",
    )
    parser.add_argument(
        "--unlabelled",
        type=_create_range_parser(int, -(2**31), 2**31 - 1),
        metavar="VALUE",
        help="a mask value that is neither class",
    )
    parser.add_argument("--method", metavar="M", help="the normalization: rfcc (default), vahadane, khan, ..., or none")
    parser.add_argument("--reference", metavar="REF", help="an image, a slide, a profile, or default, light or dark")
    parser.add_argument("--stains", help="as for normalize; he declares that the images are H&E")
    parser.add_argument("--mpp", type=parse_mpp, help="micrometers per pixel to train at (default: the images')")
    parser.add_argument("--source-mpp", type=parse_mpp, metavar="MPP", help="the images' pixel size")
    parser.add_argument(
        "--features",
        type=_create_range_parser(int, 1, 200),
        metavar="N",
        help="superpixel: features to keep (default: 40)",
    )
    parser.add_argument(
        "--patches",
        type=_create_range_parser(int, 20, 100_000),
        metavar="N",
        help="patch: patches to keep (default: 10000)",
    )
    parser.add_argument(
        "--steps", type=_create_range_parser(int, 1, 10**7), metavar="N", help="cnn, encoder: training steps"
    )
    parser.add_argument("--encoder", metavar="NAME", help="encoder: its name in timm (default: resnet18.a1_in1k)")
    parser.add_argument(
        "--seed",
        type=_create_range_parser(int, 0, 2**32),
        default=0,
        help="for sampling and initial weights (default: 0)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the model file")
    parser.add_argument("--json", action="store_true", help="print the model's description as JSON")


def _add_apply_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="from `wsinorm classify train`")
    parser.add_argument("--stains", help="as for normalize; he declares that the inputs are H&E")
    parser.add_argument("--survey", choices=["sample", "all"], help="fit on a sample of the tissue (default), or all")
    parser.add_argument("--source", metavar="PROFILE|SLIDE", help="one fit for all inputs, as for its patches")
    run_options.add_arguments(parser)


def _create_range_parser(number_type: type[int | float], minimum: float, maximum: float) -> Callable[[str], float]:
    """Return an argparse `type` that accepts numbers from `minimum` to `maximum`, inclusive."""

    def parse_number(text: str) -> float:
        invalid_value = argparse.ArgumentTypeError(
            f"expected {number_type.__name__} from {minimum} to {maximum}, got {text!r}"
        )
        try:
            value = number_type(text)
        except ValueError:
            raise invalid_value from None
        if not minimum <= value <= maximum:
            raise invalid_value
        return value

    return parse_number


def run(args: argparse.Namespace) -> int:
    """Run the selected subcommand, and return the exit status."""
    try:
        return _train_classifier(args) if args.action == "train" else _apply_classifier(args)
    except ModuleNotFoundError as error:
        missing_package = str(error.name).partition(".")[0]
        if missing_package != "torch":
            raise
        extra = "encoder" if getattr(args, "classifier", None) == "encoder" else "classify"
        raise MissingDependencyError(f"this needs torch. In wsinorm's clone, run: pip install '.[{extra}]'") from error


def _train_classifier(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from wsinorm.classify.training import train_model
    from wsinorm.io.writers.overwrite_policy import InputPaths, check_overwrite, prepare_output_file

    input_paths = InputPaths(args.images, args.masks, args.reference)
    output_path = storage.normalize_path(args.output)
    check_overwrite(output_path, args.overwrite, input_paths, is_explicit=True)
    with tqdm(desc="training", unit=" images read", disable=get_tqdm_disable(args), leave=False) as progress_bar:
        model = train_model(
            args.images,
            args.masks,
            args.classifier,
            method=args.method,
            reference=args.reference,
            stains=args.stains,
            mpp=args.mpp,
            source_mpp=args.source_mpp,
            unlabelled=args.unlabelled,
            seed=args.seed,
            features=args.features,
            patches=args.patches,
            steps=args.steps,
            encoder=args.encoder,
            on_read=progress_bar.update,
        )
    model.save(prepare_output_file(output_path, args.overwrite, input_paths))
    if args.json:
        description = {"output": output_path, "classifier": args.classifier, "method": model.method, "mpp": model.mpp}
        classifier_header = model.classifier.serialize()[0]
        print(json.dumps(description | classifier_header))
    else:
        pixel_size = f"{model.mpp:g} um/px" if model.mpp else "an unknown pixel size (give --source-mpp to record one)"
        print(f"{output_path}: {args.classifier} classifier, normalization {model.method}, at {pixel_size}")
    return 0


def _apply_classifier(args: argparse.Namespace) -> int:
    # The workers provide the parallelism. PyTorch reads this variable at import.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from wsinorm.classify import Model, epithelial_share
    from wsinorm.classify.inference import ClassificationTransform
    from wsinorm.engine.cohort import write_cohort

    model = Model.load(args.model)
    transform = ClassificationTransform.from_options(model, args.source, args.icc, args.stains, args.survey)
    if args.dry_run:
        return run_options.run_transform(transform, args)
    outcomes = write_cohort(transform, args.inputs, args.output, run_options.create_options(args))
    for outcome in outcomes:
        fraction = epithelial_share(outcome.totals)
        if args.json:
            run_options.print_json(outcome._asdict() | {"epithelial_share": fraction})
        elif not outcome.cause:
            description = "no tissue" if fraction is None else f"{fraction:.1%} of the tissue is epithelium"
            print(f"{outcome.input}: {description}")
    return run_options.get_exit_status(outcomes)

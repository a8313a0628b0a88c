"""Train or distil a model from input paths, and save it as a model file."""

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from wsinorm._utils.console import show_log
from wsinorm.errors import InvalidArgumentError, ModelError, OutputError, Parameter, prefix_errors
from wsinorm.io import model_io, storage
from wsinorm.io.discovery import SlideInput, find_inputs
from wsinorm.io.file_types import INPUT_SUFFIXES
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.readers.resample import resample_to_mpp
from wsinorm.io.readers.slide import PLAUSIBLE_MPP, Slide
from wsinorm.io.writers.overwrite_policy import InputPaths, check_overwrite, create_content_check, prepare_output_file
from wsinorm.learned.distillation import distil_network
from wsinorm.learned.inference import check_dependencies, load_model
from wsinorm.learned.methods import METHODS
from wsinorm.learned.network import NETWORK_KIND, Network
from wsinorm.learned.settings import VALID_RANGES, Training, check_range
from wsinorm.learned.training_data import (
    Domain,
    TrainingTile,
    compute_nucleus_labels,
    load_mask_labels,
    sample_tiles,
)

logger = logging.getLogger(__name__)

type Paths = storage.PathOrUrl | Iterable[storage.PathOrUrl]

TERMINAL_PROGRESS_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
LOG_FILE_PROGRESS_FORMAT = "{desc}: {percentage:.0f}%, {remaining} left{postfix}\n"
#: The kind of a checkpoint, as it appears in the JSON string that is nested in the safetensors header.
CHECKPOINT_MARKER = b'"kind\\": \\"checkpoint'
MAX_CHECKPOINT_HEADER_BYTES = 1 << 20


def train(
    sources: Paths,
    references: Paths,
    output: storage.PathOrUrl,
    settings: Training,
    *,
    labels: storage.PathOrUrl | None = None,
    mpp: float | None = None,
    source_mpp: float | None = None,
    distilled: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Train a network that maps the colors of `sources` to those of `references`, and save it.

    An interrupted call resumes from the file `output` + ".checkpoint".

    Parameters
    ----------
    sources, references : path or list of paths
        Slides, images, or directories of them.
    output : path
        The model file to write.
    settings : Training
        The method, the duration and the network's size.
    labels : path, optional
        A directory of masks for the task network of "ast". By default the task is to segment nuclei.
    mpp : float, optional
        The model's pixel size in micrometers. By default it is that of the first source.
    source_mpp : float, optional
        The pixel size of sources whose files do not state one.
    distilled : bool
        Save the network's distilled model instead of the network.
    overwrite : bool
        Replace an existing `output`, and a checkpoint of another training run.
    progress : bool
        Show a progress bar and the log on standard error.

    Returns
    -------
    dict
        The header of the model file, with its path as "output" and its "kind".
    """
    check_dependencies("torch", "onnx", "onnxscript", "onnxruntime")
    uses_labels = METHODS[settings.method].uses_labels
    if labels is not None and not uses_labels:
        raise InvalidArgumentError(
            t"{Parameter('labels')} requires a task network, and {settings.method} has none. "
            t"Pass {Parameter('method', 'ast')}."
        )
    check_range("mpp", mpp, *PLAUSIBLE_MPP)
    check_range("source_mpp", source_mpp, *PLAUSIBLE_MPP)

    with show_log(progress):
        source_inputs = _find_images(sources, labels)
        reference_inputs = _find_images(references, labels)
        inputs = source_inputs + reference_inputs
        input_paths = InputPaths([slide_input.path for slide_input in inputs], labels)
        output_path = _prepare_output_path(output, input_paths, overwrite)
        checkpoint_path = f"{output_path}.checkpoint"
        _check_checkpoint_ownership(checkpoint_path, input_paths)

        if mpp is None:
            first_mpp = open_slide(source_inputs[0].path, source_mpp=source_mpp).mpp
            mpp = first_mpp[0] if first_mpp else None
        source_tiles = sample_tiles(source_inputs, lambda path: open_slide(path, mpp, source_mpp), settings.seed)
        # The seeds differ so that two scans of one section do not yield paired tiles.
        reference_tiles = sample_tiles(reference_inputs, partial(_open_at_model_mpp, mpp=mpp), settings.seed + 1)
        if uses_labels:
            source, reference = _create_labeled_domains(source_tiles, reference_tiles, inputs, labels)
        else:
            source = Domain(source_tiles)
            reference = Domain(reference_tiles)

        onnx_bytes, step_count = _train_network(settings, source, reference, checkpoint_path, overwrite, progress)
        header = asdict(settings) | {"steps": step_count, "mpp": mpp}
        del header["minutes"]
        if distilled:
            network = Network(onnx_bytes, "", header)
            model_file = distil_network(network, source_tiles, settings.seed).to_model_file()
        else:
            model_file = model_io.ModelFile(NETWORK_KIND, header, {"onnx": np.frombuffer(onnx_bytes, np.uint8)})
        summary = _save_model_file(model_file, output_path, input_paths, overwrite)
        storage.remove_file(checkpoint_path)
    return summary


def distil(
    model: storage.PathOrUrl,
    sources: Paths,
    output: storage.PathOrUrl,
    *,
    source_mpp: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Fit the per-pixel color function that best approximates a network on `sources`, and save it.

    Parameters
    ----------
    model : path
        A trained network or an ONNX file.
    sources : path or list of paths
        Slides, images, or directories of them.
    output : path
        The model file to write.
    source_mpp : float, optional
        The pixel size of sources whose files do not state one.
    seed : int
        The seed for sampling tiles.
    overwrite : bool
        Replace an existing `output`.

    Returns
    -------
    dict
        The header of the model file, with its path as "output" and its "kind".
    """
    check_range("source_mpp", source_mpp, *PLAUSIBLE_MPP)
    check_range("seed", seed, *VALID_RANGES["seed"])
    inputs = _find_images(sources)
    input_paths = InputPaths(model, [slide_input.path for slide_input in inputs])
    output_path = _prepare_output_path(output, input_paths, overwrite)

    network = load_model(model)
    if not isinstance(network, Network):
        raise ModelError(t"{model}: expected a network, got a distilled model. Normalize with it as it is.")
    tiles = sample_tiles(inputs, partial(_open_at_model_mpp, mpp=network.mpp, source_mpp=source_mpp), seed)
    with prefix_errors(storage.normalize_path(model)):
        model_file = distil_network(network, tiles, seed).to_model_file()
    return _save_model_file(model_file, output_path, input_paths, overwrite)


def _find_images(paths: Paths, label_directory: storage.PathOrUrl | None = None) -> list[SlideInput]:
    """Return the slides and images at `paths`, excluding `label_directory`."""
    path_list = storage.to_path_list(paths)
    if not path_list:
        raise InvalidArgumentError("expected at least one slide, image or directory to train on, got none.")
    excluded_directory = None if label_directory is None else storage.normalize_path(label_directory)
    return find_inputs(path_list, excluded_directory)


def _open_at_model_mpp(path: str, mpp: float | None, source_mpp: float | None = None) -> Slide:
    """Open a slide resampled to `mpp`, or without resampling if its own pixel size is unknown."""
    slide = open_slide(path, source_mpp=source_mpp)
    return resample_to_mpp(slide, mpp if slide.mpp else None)


def _create_labeled_domains(
    source_tiles: list[TrainingTile],
    reference_tiles: list[TrainingTile],
    inputs: Sequence[SlideInput],
    label_directory: storage.PathOrUrl | None,
) -> tuple[Domain, Domain]:
    """Return the source and reference domains, labeled from the masks in `label_directory`, or else with nuclei."""
    tiles = source_tiles + reference_tiles
    if label_directory is None:
        labels = compute_nucleus_labels(tiles)
    else:
        labels = load_mask_labels(tiles, inputs, label_directory)
    source_count = len(source_tiles)
    return Domain(source_tiles, labels[:source_count]), Domain(reference_tiles, labels[source_count:])


def _train_network(
    settings: Training, source: Domain, reference: Domain, checkpoint_path: str, overwrite: bool, progress: bool
) -> tuple[bytes, int]:
    """Train, resuming from any checkpoint. Return the network as ONNX and the total number of steps."""
    from tqdm import tqdm

    from wsinorm.learned.training import Trainer, export_onnx

    trainer = Trainer(settings, source, reference)
    trainer.resume(checkpoint_path, overwrite)
    is_terminal = sys.stderr.isatty()
    with tqdm(
        desc=settings.method,
        total=1,
        initial=trainer.progress,
        disable=not progress,
        bar_format=TERMINAL_PROGRESS_FORMAT if is_terminal else LOG_FILE_PROGRESS_FORMAT,
        mininterval=1 if is_terminal else 10,
    ) as progress_bar:

        def update_progress_bar(fraction: float, status: str) -> None:
            progress_bar.set_postfix_str(status, refresh=False)
            progress_bar.update(fraction - progress_bar.n)

        trainer.run(checkpoint_path, update_progress_bar)
    return export_onnx(trainer.method.translator), trainer.step


def _prepare_output_path(output: storage.PathOrUrl, input_paths: InputPaths, overwrite: bool) -> str:
    """Return the normalized `output`. Raise now if saving the model would fail after training."""
    path = prepare_output_file(output, overwrite, input_paths)
    if path.lower().endswith((*INPUT_SUFFIXES, ".onnx")):
        raise InvalidArgumentError(
            t"{path}: {Parameter('output')} has the suffix of an image or an ONNX file. Use a name like stain.model."
        )
    if not storage.is_url(path) and not os.access(os.path.dirname(path), os.W_OK):
        raise OutputError(t"{path}: its directory is not writable. Choose another {Parameter('output')}.")
    return path


def _check_checkpoint_ownership(checkpoint_path: str, input_paths: InputPaths) -> None:
    """Raise OverwriteError if `checkpoint_path` exists and is not a checkpoint."""

    def is_checkpoint(data: bytes) -> bool:
        return model_io.is_model_file(data) and CHECKPOINT_MARKER in data

    ownership_check = create_content_check(is_checkpoint, MAX_CHECKPOINT_HEADER_BYTES)
    check_overwrite(checkpoint_path, True, input_paths, ownership_check)


def _save_model_file(
    model_file: model_io.ModelFile, output_path: str, input_paths: InputPaths, overwrite: bool
) -> dict[str, Any]:
    """Save `model_file` and return its summary. The overwrite policy is checked again, since time has passed."""
    model_io.save_model(model_file, prepare_output_file(output_path, overwrite, input_paths))
    logger.debug("Saved a model of kind %s to %s", model_file.kind, output_path)
    return {"output": output_path, "kind": model_file.kind, **model_file.header}

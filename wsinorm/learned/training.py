"""The training loop, the losses that all methods share, checkpoints, and the export to ONNX."""

import hashlib
import logging
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import binary_dilation
from torch import Tensor
from torch.nn.functional import l1_loss

from wsinorm.color.density import Float64Array
from wsinorm.errors import ModelError, OverwriteError, Parameter, WsinormError, prefix_errors
from wsinorm.io import model_io, storage
from wsinorm.learned.methods import METHODS
from wsinorm.learned.methods.layers import RECEPTIVE_RADIUS, Batch, Losses, compute_structure_loss
from wsinorm.learned.network import DEFAULT_CORE_SIZE
from wsinorm.learned.settings import Training
from wsinorm.learned.training_data import PATCH_SIZE, Domain

logger = logging.getLogger(__name__)

GENERATOR_LEARNING_RATE = 1e-3
CRITIC_LEARNING_RATE = 2e-3
ADAM_BETAS = (0.5, 0.99)

IDENTITY_LOSS_WEIGHT = 10.0
STRUCTURE_LOSS_WEIGHT = 1.0
BACKGROUND_LOSS_WEIGHT = 1.0
UNSEEN_COLOR_LOSS_WEIGHT = 0.5

#: The size in pixels of each uniform square in the patch of unseen colors.
SWATCH_SIZE = 8
#: The edge length, in 8-bit units, of the RGB bins that count as seen or unseen.
COLOR_BIN_SIZE = 16

CHECKPOINT_KIND = "checkpoint"
CHECKPOINT_INTERVAL_SECONDS = 10.0


class Trainer:
    """Train a method's networks on two domains.

    The patches of a step depend only on the seed and the step number, so a resumed run equals an uninterrupted one.
    """

    def __init__(self, settings: Training, source: Domain, reference: Domain) -> None:
        self.settings = settings
        self.source = source
        self.reference = reference
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.step = 0
        self.elapsed_seconds = 0.0

        class_count = int(max(source.labels.max(), reference.labels.max())) + 1
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.method = METHODS[settings.method].create(settings.width, class_count)
        self.method.to(self.device)

        self._critic_parameters = list(self.method.critics.parameters())
        critic_ids = {id(parameter) for parameter in self._critic_parameters}
        self._generator_parameters = [
            parameter for parameter in self.method.parameters() if id(parameter) not in critic_ids
        ]
        parameter_groups = [{"params": self._generator_parameters}, {"params": self._critic_parameters}]
        self._optimizer = torch.optim.Adam(parameter_groups, betas=ADAM_BETAS, fused=True)
        self._unseen_bins = _find_unseen_color_bins(source)
        self._fingerprint = _compute_fingerprint(settings, source, reference)

    @property
    def progress(self) -> float:
        """The completed fraction of the training, from 0 to 1."""
        return self.settings.compute_progress(self.step, self.elapsed_seconds)

    def run(self, checkpoint_path: str, on_step: Callable[[float, str], None]) -> None:
        """Train to the end. After each step, call `on_step` with the progress and a status line."""
        start_time = time.monotonic() - self.elapsed_seconds
        last_checkpoint_seconds = self.elapsed_seconds
        while self.progress < 1:
            generator_loss, critic_loss = self._run_step()
            if not np.isfinite(generator_loss + critic_loss):
                raise ModelError(
                    t"training diverged at step {self.step}. "
                    t"Try another {Parameter('seed')}, with {Parameter('overwrite', True)}."
                )
            self.elapsed_seconds = time.monotonic() - start_time
            if self.elapsed_seconds - last_checkpoint_seconds >= CHECKPOINT_INTERVAL_SECONDS:
                self._save_checkpoint(checkpoint_path)
                last_checkpoint_seconds = self.elapsed_seconds
            status = f"step {self.step}, generator {generator_loss:.3f}, critic {critic_loss:.3f}, on {self.device}"
            on_step(self.progress, status)

    def resume(self, checkpoint_path: str, overwrite: bool) -> None:
        """Restore the state from `checkpoint_path`, if it exists.

        A checkpoint that is damaged, or from other images or settings, raises OverwriteError. With `overwrite` it is
        ignored, and replaced later.
        """
        if not storage.exists(checkpoint_path):
            return
        try:
            checkpoint = model_io.load_model(checkpoint_path, CHECKPOINT_KIND)
        except WsinormError as error:
            logger.debug("Cannot load the checkpoint: %s", error)
            checkpoint = None

        with prefix_errors(checkpoint_path), model_io.translate_model_errors():
            if checkpoint is not None and checkpoint.header.get("fingerprint") == self._fingerprint:
                self._restore_checkpoint(checkpoint)
                logger.info("%s: resuming at step %d", checkpoint_path, self.step)
            elif not overwrite:
                raise OverwriteError(
                    t"this checkpoint is damaged, or is from other images or settings. "
                    t"Pass {Parameter('overwrite', True)} to replace it."
                )

    def _run_step(self) -> tuple[float, float]:
        """Update all networks once. Return the generator loss and the critic loss."""
        # Adversarial training oscillates unless the learning rates decay, which they do over the second half.
        decay = min(1, 2 * (1 - self.progress))
        generator_group, critic_group = self._optimizer.param_groups
        generator_group["lr"] = GENERATOR_LEARNING_RATE * decay
        critic_group["lr"] = CRITIC_LEARNING_RATE * decay

        losses = self._compute_losses(np.random.default_rng([self.settings.seed, self.step]))
        self._optimizer.zero_grad()
        losses.generator.backward(inputs=self._generator_parameters, retain_graph=True)
        losses.critic.backward(inputs=self._critic_parameters)
        self._optimizer.step()
        self.step += 1
        return losses.generator.item(), losses.critic.item()

    def _compute_losses(self, rng: np.random.Generator) -> Losses:
        """Sample a batch, and return the method's losses with the shared ones added to the generator loss."""
        batch = self._sample_batch(rng)
        source_background, reference_background = self._sample_background_patches(rng)
        unseen_colors = self._sample_unseen_color_patch(rng)

        outputs = self.method.translator(torch.cat([batch.source, batch.reference, source_background, unseen_colors]))
        batch_size = self.settings.batch
        source_output, reference_output, background_output, unseen_output = outputs.split(
            [batch_size, batch_size, 1, 1]
        )
        method_losses = self.method.compute_losses(batch, source_output)
        shared_loss = (
            IDENTITY_LOSS_WEIGHT * l1_loss(reference_output, batch.reference)
            + STRUCTURE_LOSS_WEIGHT * compute_structure_loss(batch.source, source_output)
            + BACKGROUND_LOSS_WEIGHT * l1_loss(background_output, reference_background)
            + UNSEEN_COLOR_LOSS_WEIGHT * l1_loss(unseen_output, unseen_colors)
        )
        return Losses(method_losses.generator + shared_loss, method_losses.critic)

    def _sample_batch(self, rng: np.random.Generator) -> Batch:
        source_rgb, source_labels = self.source.sample_patches(self.settings.batch, rng)
        reference_rgb, reference_labels = self.reference.sample_patches(self.settings.batch, rng)
        return Batch(
            source=self._to_tensor(source_rgb),
            reference=self._to_tensor(reference_rgb),
            source_labels=torch.from_numpy(source_labels).to(self.device).long(),
            reference_labels=torch.from_numpy(reference_labels).to(self.device).long(),
        )

    def _sample_background_patches(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return uniform patches of a random source's background and of the references' median background."""
        source_color = rng.choice(_get_backgrounds_or_white(self.source))
        reference_color = np.median(_get_backgrounds_or_white(self.reference), axis=0)
        repeats = (1, PATCH_SIZE, PATCH_SIZE, 1)
        return self._to_tensor(np.tile(source_color, repeats)), self._to_tensor(np.tile(reference_color, repeats))

    def _sample_unseen_color_patch(self, rng: np.random.Generator) -> Tensor:
        """Return a patch of colors that the sources lack, such as those of ink. No other loss constrains them."""
        swatches_per_row = PATCH_SIZE // SWATCH_SIZE
        bins = rng.choice(self._unseen_bins, (1, swatches_per_row, swatches_per_row))
        colors = (bins + rng.random(bins.shape)) * COLOR_BIN_SIZE
        return self._to_tensor(colors.repeat(SWATCH_SIZE, axis=1).repeat(SWATCH_SIZE, axis=2))

    def _to_tensor(self, rgb: NDArray[np.generic]) -> Tensor:
        """Convert (n, height, width, 3) from 0 to 255 to float32 (n, 3, height, width) from 0 to 1, on the device."""
        return torch.from_numpy(rgb.astype(np.float32) / 255).to(self.device).permute(0, 3, 1, 2)

    def _save_checkpoint(self, path: str) -> None:
        tensors = {f"network/{name}": tensor for name, tensor in self.method.state_dict().items()}
        for index, parameter_state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in parameter_state.items()}
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        header = {"fingerprint": self._fingerprint, "step": self.step, "seconds": self.elapsed_seconds}
        model_io.save_model(model_io.ModelFile(CHECKPOINT_KIND, header, arrays), path)
        logger.debug("Saved step %d to %s", self.step, path)

    def _restore_checkpoint(self, checkpoint: model_io.ModelFile) -> None:
        network_state = {}
        optimizer_state = self._optimizer.state_dict()
        for key, array in checkpoint.arrays.items():
            match key.split("/"):
                case ["network", name]:
                    network_state[name] = torch.tensor(array)
                case ["optimizer", index, name]:
                    parameter_state = optimizer_state["state"].setdefault(int(index), {})
                    parameter_state[name] = torch.tensor(array)
        self.method.load_state_dict(network_state)
        self._optimizer.load_state_dict(optimizer_state)
        self.step = checkpoint.header["step"]
        self.elapsed_seconds = checkpoint.header["seconds"]


def export_onnx(translator: torch.nn.Module) -> bytes:
    """Serialize `translator` as ONNX, so that it runs like a user's network, without PyTorch."""
    window_size = DEFAULT_CORE_SIZE + 2 * (RECEPTIVE_RADIUS + 1)
    example_input = torch.zeros(1, 3, window_size, window_size)
    # The exporter logs a warning for each operator of an optional package that is not installed.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(translator.cpu().eval(), (example_input,), dynamo=True, verbose=False)
    assert program is not None

    # The exporter's metadata holds stack traces, which contain local paths.
    model = program.model_proto
    graph = model.graph
    model.ClearField("metadata_props")
    graph.ClearField("metadata_props")
    for protos in (graph.node, graph.input, graph.output, graph.value_info, graph.initializer):
        for proto in protos:
            proto.ClearField("metadata_props")
    return model.SerializeToString()


def _compute_fingerprint(settings: Training, source: Domain, reference: Domain) -> str:
    """Hash everything that a checkpoint must share with the run that resumes from it."""
    digest = hashlib.sha256(repr((settings.method, settings.seed, settings.width, settings.batch)).encode())
    for array in (source.rgb, source.labels, reference.rgb, reference.labels):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _get_backgrounds_or_white(domain: Domain) -> Float64Array:
    """Return the domain's background colors as (n, 3), or only white if it has none."""
    return domain.backgrounds if len(domain.backgrounds) else np.full((1, 3), 255.0)


def _find_unseen_color_bins(source: Domain) -> NDArray[np.intp]:
    """Return the indices, of shape (n, 3), of the RGB bins that neither hold nor adjoin a color of `source`."""
    bin_count = 256 // COLOR_BIN_SIZE
    red, green, blue = (source.rgb[:, ::4, ::4] // COLOR_BIN_SIZE).reshape(-1, 3).T
    is_seen = np.zeros((bin_count, bin_count, bin_count), np.bool_)
    is_seen[red, green, blue] = True
    is_seen = binary_dilation(is_seen, np.ones((3, 3, 3)))
    is_seen[0, -1, 0] = False  # Pure green, so that the result is never empty.
    return np.argwhere(~is_seen)

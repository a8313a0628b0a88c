"""Pretrained encoders, loaded through timm. This module needs the `encoder` extra."""

import hashlib
import json
import logging
import os
import threading
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsinorm.color.pixels import UInt8Array
from wsinorm.errors import MissingDependencyError, ModelError, format_error

try:
    import timm
    import torch
except ModuleNotFoundError as error:
    raise MissingDependencyError("an encoder needs timm. In wsinorm's clone, run: pip install '.[encoder]'") from error

logger = logging.getLogger(__name__)

BATCH_SIZE = 16
#: Increment this when the result of `preprocess_images` or `embed_patches` changes, to invalidate cached features.
EMBEDDING_VERSION = 1
_load_lock = threading.Lock()

#: The name, size, mtime and ctime of each file in a directory.
type FileStats = tuple[tuple[str, int, int, int], ...]


class Encoder:
    """A frozen timm model, on an accelerator if one is available."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: timm's models have no common type that declares `forward_intermediates`.
        self.network: Any = _create_network(name)
        #: The SHA-256 of the weights.
        self.digest = _hash_weights(self.network)

        data_config = timm.data.resolve_model_data_config(self.network)
        #: The width and height in pixels of the images that it was trained on.
        self.input_size: int = data_config["input_size"][-1]
        #: The settings that `preprocess_images` and `embed_patches` apply to pixels, as JSON values.
        self.preprocessing = {
            "input_size": self.input_size,
            "mean": [float(value) for value in data_config["mean"]],
            "std": [float(value) for value in data_config["std"]],
        }
        configuration = {
            "versions": [EMBEDDING_VERSION, timm.__version__],
            "weights": self.digest,
            "preprocessing": self.preprocessing,
            "architecture": _describe_architecture(self.network),
        }
        #: Covers everything that determines the features, whereas `digest` covers only the weights.
        self.cache_key = hashlib.sha256(json.dumps(configuration, sort_keys=True).encode()).hexdigest()

        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self.network.to(self.device).to(memory_format=torch.channels_last)
        self._mean = torch.tensor(data_config["mean"], device=self.device)
        self._std = torch.tensor(data_config["std"], device=self.device)
        logger.debug("Loaded the encoder %s on %s, with weights %s", name, self.device, self.digest)

    def preprocess_images(self, rgb: UInt8Array) -> torch.Tensor:
        """Convert uint8 (n, height, width, 3) to standardized float32 (n, 3, height, width) on the device."""
        images = torch.tensor(rgb, device=self.device) / 255
        return ((images - self._mean) / self._std).permute(0, 3, 1, 2)

    @torch.inference_mode()
    def embed_patches(self, patches: UInt8Array) -> NDArray[np.float32]:
        """Return the features, (n, feature_count), of `patches`, (n, size, size, 3), resized to `input_size`.

        If the network returns several tokens, the first is used.
        """
        batches = []
        for start in range(0, len(patches), BATCH_SIZE):
            images = self.preprocess_images(patches[start : start + BATCH_SIZE])
            if images.shape[-1] != self.input_size:
                images = torch.nn.functional.interpolate(images, self.input_size, mode="bilinear", antialias=True)
            features = self.network(images)
            if features.ndim == 3:
                features = features[:, 0]
            batches.append(features.float().cpu().numpy())
        return np.concatenate(batches)

    @torch.inference_mode()
    def compute_feature_maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return feature maps of shape (n, channels, rows, columns), finest first, for preprocessed `images`."""
        indices = self._stage_indices
        feature_maps = self.network.forward_intermediates(
            images, indices=indices, stop_early=True, intermediates_only=True
        )
        return list(feature_maps)

    @cached_property
    def _stage_indices(self) -> list[int]:
        """The index of the last stage at each resolution from 1/4 to 1/16."""
        last_index_by_reduction = {}
        for index, stage in enumerate(getattr(self.network, "feature_info", ())):
            if 4 <= stage["reduction"] <= 16:
                last_index_by_reduction[stage["reduction"]] = index
        if not last_index_by_reduction or not hasattr(self.network, "forward_intermediates"):
            raise ModelError(f"the encoder {self.name} provides no feature maps. Choose a ResNet or a ViT.")
        return list(last_index_by_reduction.values())


def load_encoder(name: str) -> Encoder:
    """Return the encoder with this timm name, from a cache unless its local files have changed."""
    with _load_lock:
        return _load_cached_encoder(name, _get_local_file_stats(name))


@lru_cache(maxsize=2)
def _load_cached_encoder(name: str, file_stats: FileStats) -> Encoder:
    """Load an encoder. `file_stats` is only part of the cache key, so that a modified local one is loaded again."""
    return Encoder(name)


def _create_network(name: str) -> torch.nn.Module:
    try:
        return timm.create_model(name, pretrained=True, num_classes=0).eval().requires_grad_(False)
    except Exception as error:  # timm passes on the errors of its HTTP client, its file formats and any architecture.
        raise ModelError(
            f"the encoder {name} cannot be loaded ({format_error(error)[:300]}). Pass a timm model name, such as "
            "resnet18.a1_in1k, hf-hub:OWNER/MODEL or local-dir:DIRECTORY."
        ) from error


def _hash_weights(network: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode() + tensor.float().numpy().tobytes())
    return digest.hexdigest()


def _describe_architecture(network: torch.nn.Module) -> dict[str, object]:
    """Return each module's class, settings and non-persistent buffers as JSON values.

    Settings such as the pooling type and the number of attention heads appear in neither the weights nor `repr`.
    """
    description: dict[str, object] = {}
    for name, module in network.named_modules():
        settings = {key: _describe_setting(value) for key, value in vars(module).items() if not key.startswith("_")}
        description[name] = [type(module).__qualname__, settings]
    persistent_names = network.state_dict().keys()
    for name, buffer in network.named_buffers():
        if name not in persistent_names:
            description[name] = hashlib.sha256(buffer.float().numpy().tobytes()).hexdigest()
    return description


def _describe_setting(value: object) -> object:
    """Return a JSON value without memory addresses or file paths, so that it is the same in every process."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_describe_setting(item) for item in value]
    return getattr(value, "__qualname__", type(value).__qualname__)


def _get_local_file_stats(name: str) -> FileStats:
    """Return the name, size, mtime and ctime of each file of a local-dir encoder. Other encoders have none."""
    source, _, directory = name.partition(":")
    if source != "local-dir" or not os.path.isdir(directory):
        return ()
    with os.scandir(directory) as entries:
        stats = {entry.name: entry.stat() for entry in entries if entry.is_file()}
    return tuple((key, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for key, stat in sorted(stats.items()))

"""A small convolutional head on the feature maps of a frozen, pretrained encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from wsinorm._utils.geometry import Region, ceil_div
from wsinorm.classify.classifier import Classifier, NamedArrays, TrainingOptions, check_class_counts
from wsinorm.classify.tile import Float32Array, Tile, TrainingExample, crop_or_pad
from wsinorm.color.pixels import UInt8Array
from wsinorm.errors import ModelError
from wsinorm.learned.encoders import Encoder, load_encoder

DEFAULT_ENCODER = "resnet18.a1_in1k"
#: The encoder runs at half resolution, so that its receptive field covers whole glands.
DOWNSAMPLE_FACTOR = 2
#: The spacing of the feature map, in image pixels. The head predicts 2 x 2 values per cell.
CELL_SIZE = 16
#: The period of the encoder's strides, in image pixels. Inputs are aligned to this grid.
GRID_STEP = 32
#: In encoder pixels. An encoder with a larger receptive radius runs on overlapping windows.
MAX_ENCODER_RADIUS = 192

HEAD_CHANNEL_COUNT = 48
HEAD_DILATIONS = (1, 2, 1)
#: The head's receptive radius, in image pixels.
HEAD_RADIUS = CELL_SIZE * (sum(HEAD_DILATIONS) + 1)

DEFAULT_STEP_COUNT = 800
BATCH_SIZE = 8
#: The width of a training crop, in cells.
CROP_SIZE = 20
LEARNING_RATE = 3e-3
WARMUP_STEP_COUNT = 20
#: The memory limit for the feature maps of all training images.
MAX_FEATURE_BYTES = 1 << 29


class _LabeledFeatures(NamedTuple):
    #: Float16, with shape (channels, rows, columns).
    features: Tensor
    #: The area fractions of stroma and of epithelium, with shape (2, 2 * rows, 2 * columns).
    labels: Tensor


@dataclass(frozen=True, eq=False)
class EncoderClassifier(Classifier):
    """A trained head, and the identity of the encoder that it requires."""

    name = "encoder"
    supported_options = ("encoder", "steps")

    encoder_name: str
    #: The SHA-256 of the encoder's weights, which the model file does not contain.
    encoder_digest: str
    #: The encoder's receptive radius in image pixels, or None if it runs on overlapping windows.
    encoder_radius: int | None
    weights: NamedArrays
    #: The encoder's input size, mean and std during training. Models written by 0.2.0 do not record them.
    preprocessing: Mapping[str, Any] | None = None

    @property
    def receptive_radius(self) -> int:  # type: ignore[override]
        """The combined receptive radius of the encoder and the head, in image pixels."""
        if self.encoder_radius:
            return HEAD_RADIUS + self.encoder_radius + GRID_STEP
        return HEAD_RADIUS + _compute_window_size(self._load_encoder())

    @classmethod
    @override
    def train(cls, examples: Sequence[TrainingExample], options: TrainingOptions) -> Self:
        encoder_name = DEFAULT_ENCODER if options.encoder is None else options.encoder
        step_count = DEFAULT_STEP_COUNT if options.steps is None else options.steps
        encoder = load_encoder(encoder_name)
        encoder_radius = _measure_receptive_radius(encoder)
        rng = np.random.default_rng(options.seed)

        max_bytes_per_image = MAX_FEATURE_BYTES // (2 * len(examples))
        dataset = []
        for example in examples:
            for variant in (example, _transpose_example(example)):
                item = _encode_example(encoder, encoder_radius, variant, max_bytes_per_image, rng)
                if item.labels.any():
                    dataset.append(item)

        with torch.random.fork_rng():
            torch.manual_seed(options.seed)
            weights = _train_head(dataset, step_count, encoder.device, rng)
        arrays = {name: weight.detach().cpu().numpy() for name, weight in weights.items()}
        return cls(encoder_name, encoder.digest, encoder_radius, arrays, encoder.preprocessing)

    @torch.inference_mode()
    @override
    def predict(self, tile: Tile, region: Region) -> Float32Array:
        encoder = self._load_encoder()
        features, feature_region = _encode_region(encoder, self.encoder_radius, tile, region.pad(HEAD_RADIUS))
        weights = {name: torch.tensor(weight, device=encoder.device) for name, weight in self.weights.items()}
        logits = _compute_logits(weights, features[None])
        logits = functional.interpolate(logits, scale_factor=CELL_SIZE // 2, mode="bilinear")
        probabilities = logits[0, 0].sigmoid().cpu().numpy()
        return crop_or_pad(probabilities, feature_region, region, fill_value=0) * tile.crop(region).tissue

    @override
    def serialize(self) -> tuple[dict[str, Any], NamedArrays]:
        header: dict[str, Any] = {
            "encoder": self.encoder_name,
            "encoder_sha256": self.encoder_digest,
            "reach": self.encoder_radius,
        }
        if self.preprocessing is not None:
            header["encoder_preprocessing"] = self.preprocessing
        return header, self.weights

    @classmethod
    @override
    def deserialize(cls, header: Mapping[str, Any], arrays: NamedArrays) -> Self:
        encoder_radius = header["reach"]
        if encoder_radius:
            encoder_radius = min(max(int(encoder_radius), CELL_SIZE), MAX_ENCODER_RADIUS * DOWNSAMPLE_FACTOR)
        return cls(
            encoder_name=str(header["encoder"]),
            encoder_digest=str(header["encoder_sha256"]),
            encoder_radius=encoder_radius,
            weights=arrays,
            preprocessing=header.get("encoder_preprocessing"),
        )

    def _load_encoder(self) -> Encoder:
        """Load the encoder, and raise `ModelError` if it differs from the one used in training."""
        encoder = load_encoder(self.encoder_name)
        if encoder.digest != self.encoder_digest:
            raise ModelError(
                f"the weights of {self.encoder_name} have SHA-256 {encoder.digest[:12]}, but the model was trained "
                f"with {self.encoder_digest[:12]}. Train the model again."
            )
        if self.preprocessing is not None and encoder.preprocessing != self.preprocessing:
            raise ModelError(
                f"the preprocessing of {self.encoder_name} is {encoder.preprocessing}, but the model was trained with "
                f"{self.preprocessing}. Restore the encoder's configuration, or train the model again."
            )
        return encoder


def _preprocess_image(encoder: Encoder, rgb: UInt8Array) -> Tensor:
    """Convert an image (height, width, 3) to a downsampled encoder input (1, 3, height / 2, width / 2)."""
    images = encoder.preprocess_images(np.ascontiguousarray(rgb)[None])
    return functional.avg_pool2d(images, DOWNSAMPLE_FACTOR)


def _compute_cell_features(encoder: Encoder, images: Tensor) -> Tensor:
    """Convert downsampled inputs (n, 3, height, width) to one feature vector per cell (n, channels, rows, columns)."""
    row_count = images.shape[2] * DOWNSAMPLE_FACTOR // CELL_SIZE
    column_count = images.shape[3] * DOWNSAMPLE_FACTOR // CELL_SIZE
    resized_maps = []
    for feature_map in encoder.compute_feature_maps(images):
        if feature_map.shape[2] >= row_count:
            resized_maps.append(functional.adaptive_avg_pool2d(feature_map, (row_count, column_count)))
        else:
            resized_maps.append(functional.interpolate(feature_map, (row_count, column_count), mode="bilinear"))
    return torch.cat(resized_maps, dim=1)


def _measure_receptive_radius(encoder: Encoder) -> int | None:
    """Return the encoder's receptive radius in image pixels, by tracing which features a block of NaNs affects.

    Return None if the radius exceeds `MAX_ENCODER_RADIUS`, as with global attention, or if the input size is fixed.
    """
    input_size = 2 * (MAX_ENCODER_RADIUS + GRID_STEP)
    nan_slice = slice(input_size // 2, input_size // 2 + GRID_STEP // DOWNSAMPLE_FACTOR)
    images = torch.zeros((1, 3, input_size, input_size), device=encoder.device)
    images[..., nan_slice, nan_slice] = torch.nan
    try:
        features = _compute_cell_features(encoder, images)[0]
    except AssertionError, RuntimeError:  # The encoder accepts only its configured input size.
        return None
    affected_x = features.isnan().any(0).any(0).nonzero()[:, 0] * CELL_SIZE
    left_extent = nan_slice.start * DOWNSAMPLE_FACTOR - int(affected_x.min())
    right_extent = int(affected_x.max()) + CELL_SIZE - nan_slice.stop * DOWNSAMPLE_FACTOR
    radius = max(left_extent, right_extent) + CELL_SIZE
    return radius if radius <= MAX_ENCODER_RADIUS * DOWNSAMPLE_FACTOR else None


def _compute_window_size(encoder: Encoder) -> int:
    """Return the width of the overlapping windows in image pixels. Half of it is a multiple of `GRID_STEP`."""
    return ceil_div(encoder.input_size * DOWNSAMPLE_FACTOR, 2 * GRID_STEP) * 2 * GRID_STEP


@torch.inference_mode()
def _encode_region(encoder: Encoder, encoder_radius: int | None, tile: Tile, region: Region) -> tuple[Tensor, Region]:
    """Return features (channels, rows, columns) and their extent, which includes the valid part of `region`."""
    if not encoder_radius:
        return _encode_overlapping_windows(encoder, tile, region)
    feature_region = region.pad(encoder_radius).intersect(tile.valid_region).align_to_grid(GRID_STEP)
    image = _preprocess_image(encoder, tile.crop(feature_region).rgb)
    return _compute_cell_features(encoder, image)[0], feature_region


def _encode_overlapping_windows(encoder: Encoder, tile: Tile, region: Region) -> tuple[Tensor, Region]:
    """Encode windows that overlap by half, on a grid anchored to the slide, and blend them to avoid seams."""
    window_size = _compute_window_size(encoder)
    window_cells = window_size // CELL_SIZE
    stride = window_size // 2
    feature_region = region.intersect(tile.valid_region).align_to_grid(stride)
    padded = feature_region.pad(stride)
    cell_centers = torch.arange(window_cells, device=encoder.device) + 0.5
    triangle_weights = 1 - (cell_centers * 2 * CELL_SIZE / window_size - 1).abs()

    blended = None
    origins = Region(padded.x, padded.y, padded.width - stride, padded.height - stride)
    for origin in origins.iter_tiles(stride):
        image = _preprocess_image(encoder, tile.crop(Region(origin.x, origin.y, window_size, window_size)).rgb)
        image = functional.interpolate(image, encoder.input_size, mode="bilinear")
        resized_maps = [
            functional.interpolate(feature_map, window_cells, mode="bilinear")
            for feature_map in encoder.compute_feature_maps(image)
        ]
        features = torch.cat(resized_maps, dim=1)[0]
        if blended is None:
            blended = features.new_zeros(len(features), padded.height // CELL_SIZE, padded.width // CELL_SIZE)
        row = (origin.y - padded.y) // CELL_SIZE
        column = (origin.x - padded.x) // CELL_SIZE
        weighted = features * triangle_weights * triangle_weights[:, None]
        blended[:, row : row + window_cells, column : column + window_cells] += weighted
    assert blended is not None
    margin = window_cells // 2
    return blended[:, margin:-margin, margin:-margin], feature_region


def _compute_logits(weights: Mapping[str, Tensor], features: Tensor, training: bool = False) -> Tensor:
    """Run the head on features (n, channels, rows, columns), and return logits (n, 1, 2 * rows, 2 * columns)."""

    def convolve(layer: str, values: Tensor, padding: int = 0, dilation: int = 1) -> Tensor:
        return functional.conv2d(values, weights[layer], weights[f"{layer}.bias"], padding=padding, dilation=dilation)

    values = (features - weights["mean"]) / weights["deviation"]
    values = convolve("in", functional.dropout2d(values, 0.15, training)).relu()
    for index, dilation in enumerate(HEAD_DILATIONS):
        values = values + convolve(f"context{index}", values, padding=dilation, dilation=dilation).relu()
    return functional.pixel_shuffle(convolve("out", values), 2)


def _train_head(
    dataset: Sequence[_LabeledFeatures], step_count: int, device: torch.device | str, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Return the head's trained weights, with the mean and deviation that standardize its input."""
    class_weights = _compute_class_weights(dataset).to(device)
    feature_sample = torch.cat([item.features.flatten(1)[:, ::9].float() for item in dataset], dim=1)
    initial_weights = _initialize_head(input_channel_count=len(feature_sample))
    weights = {name: weight.to(device).requires_grad_() for name, weight in initial_weights.items()}
    optimizer = torch.optim.AdamW(list(weights.values()), weight_decay=0.1)
    weights["mean"] = feature_sample.mean(1)[:, None, None].to(device)
    weights["deviation"] = (feature_sample.std(1)[:, None, None] + 1e-3).to(device)

    for step in range(step_count):
        warmup = (step + 1) / WARMUP_STEP_COUNT
        decay = 1 - step / step_count
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(warmup, decay)
        indices = rng.integers(len(dataset), size=BATCH_SIZE).tolist()
        crops = [_crop_randomly(dataset[index], CROP_SIZE, rng) for index in indices]
        features = torch.stack([crop.features for crop in crops]).to(device, torch.float32)
        labels = torch.stack([crop.labels for crop in crops]).to(device, torch.float32)
        logits = _compute_logits(weights, features, training=True)
        # The negative log-likelihoods of stroma and of epithelium.
        class_losses = functional.softplus(torch.cat([logits, -logits], dim=1))
        loss = (class_losses * labels * class_weights).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return weights


def _initialize_head(input_channel_count: int) -> dict[str, Tensor]:
    shapes = {"in": (HEAD_CHANNEL_COUNT, input_channel_count, 1, 1), "out": (4, HEAD_CHANNEL_COUNT, 1, 1)}
    for index in range(len(HEAD_DILATIONS)):
        shapes[f"context{index}"] = (HEAD_CHANNEL_COUNT, HEAD_CHANNEL_COUNT, 3, 3)
    weights = {name: torch.nn.init.kaiming_uniform_(torch.empty(shape), a=5**0.5) for name, shape in shapes.items()}
    biases = {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    return weights | biases


def _compute_class_weights(dataset: Sequence[_LabeledFeatures]) -> Tensor:
    """Return the loss weights (2, 1, 1) that balance stroma and epithelium. Raise `ModelError` if one is too rare."""
    counts = torch.zeros(2, dtype=torch.int64)
    for item in dataset:
        counts += (item.labels > 0.5).count_nonzero(dim=(1, 2))
    stroma_count, epithelium_count = counts.tolist()
    check_class_counts(stroma_count, epithelium_count, "cells")
    return (counts.sum() / 2 / counts)[:, None, None]


def _transpose_example(example: TrainingExample) -> TrainingExample:
    """Reflect `example` about its anti-diagonal, for augmentation: encoders are not invariant to that."""

    def transpose(array: NDArray[Any]) -> NDArray[Any]:
        return array[::-1, ::-1].swapaxes(0, 1)

    region = Region(0, 0, example.tile.region.height, example.tile.region.width)
    tile = Tile(transpose(example.tile.rgb), transpose(example.tile.tissue), region, valid_region=region)
    return TrainingExample(tile, transpose(example.epithelium), transpose(example.stroma))


def _encode_example(
    encoder: Encoder, encoder_radius: int | None, example: TrainingExample, max_bytes: int, rng: np.random.Generator
) -> _LabeledFeatures:
    """Encode a whole example. If its features exceed `max_bytes`, keep the best labeled of four random crops."""
    tile = example.tile
    features, feature_region = _encode_region(encoder, encoder_radius, tile, tile.region)
    masks = [
        crop_or_pad(mask, tile.region, feature_region, fill_value=False)
        for mask in (example.stroma, example.epithelium)
    ]
    labels = functional.avg_pool2d(torch.from_numpy(np.stack(masks)).float(), CELL_SIZE // 2)
    item = _LabeledFeatures(features.cpu().half().clone(), labels)
    if item.features.nbytes <= max_bytes:
        return item
    max_cell_count = max_bytes / item.features.element_size() / len(item.features)
    crop_size = max(int(max_cell_count**0.5), CROP_SIZE)
    crops = (_crop_randomly(item, crop_size, rng) for _ in range(4))
    best_crop = max(crops, key=lambda crop: float(crop.labels.sum()))
    return _LabeledFeatures(best_crop.features.clone(), best_crop.labels.clone())


def _crop_randomly(item: _LabeledFeatures, size: int, rng: np.random.Generator) -> _LabeledFeatures:
    """Return a random square crop of `size` cells, zero-padded if `item` is smaller."""
    _, row_count, column_count = item.features.shape
    row = int(rng.integers(max(row_count - size, 0) + 1))
    column = int(rng.integers(max(column_count - size, 0) + 1))
    return _LabeledFeatures(
        _crop_square(item.features, row, column, size), _crop_square(item.labels, 2 * row, 2 * column, 2 * size)
    )


def _crop_square(values: Tensor, row: int, column: int, size: int) -> Tensor:
    crop = values[:, row : row + size, column : column + size]
    return functional.pad(crop, (0, size - crop.shape[2], 0, size - crop.shape[1]))

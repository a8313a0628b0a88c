"""Find the images in a training sample of any structure, following torchvision's transforms.v2."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils._pytree import MappingKey, tree_flatten_with_path, tree_unflatten

from wsinorm.errors import InvalidArgumentError, Parameter
from wsinorm.methods.profile import Profile

#: Pillow images in other modes, such as L, P and I, are masks if the sample also has a color image.
COLOR_MODES = frozenset({"RGB", "RGBA", "RGBa", "RGBX", "CMYK", "YCbCr", "LAB", "HSV"})
_ANNOTATION_KEY = re.compile(r"(^|_)(mask|label)s?$")


class _Leaf(NamedTuple):
    value: Any
    #: The innermost dictionary key above the value, or None outside dictionaries.
    key: str | None


def map_images(inputs: tuple[Any, ...], transform: Callable[[list[Any]], list[Any]]) -> Any:
    """Call `transform` once with all images in `inputs`, and return the sample with its results in their positions.

    Every other value is returned as the same object. A single input is returned without an enclosing tuple.
    """
    if not inputs:
        raise TypeError("expected at least one positional argument: an image, a batch or a sample")
    sample = inputs if len(inputs) > 1 else inputs[0]
    if isinstance(sample, Mapping) and "image" in sample and not isinstance(sample, dict):
        sample = dict(sample)
    entries, structure = tree_flatten_with_path(sample)
    if structure.is_leaf() and isinstance(sample, dict):  # PyTorch does not traverse custom subclasses of dict.
        entries, structure = tree_flatten_with_path(dict(sample))

    leaves = []
    for path, value in entries:
        keys = [str(step.key) for step in path if isinstance(step, MappingKey)]
        leaves.append(_Leaf(value, keys[-1] if keys else None))
    if any(isinstance(leaf.value, Profile) and leaf.key is None for leaf in leaves):
        raise InvalidArgumentError(
            t"a Profile was passed positionally, but {Parameter('source')} is keyword-only. "
            t"Call module(images, source=profile)."
        )

    values = [leaf.value for leaf in leaves]
    indices = _find_image_indices(leaves)
    images = transform([values[index] for index in indices]) if indices else []
    for index, image in zip(indices, images, strict=True):
        values[index] = image
    return tree_unflatten(values, structure)


def _find_image_indices(leaves: list[_Leaf]) -> list[int]:
    """Return all explicit images or, if there are none, the first value that can be an image.

    Arrays and tensors of the wrong shape are returned too when nothing else qualifies, so that the caller rejects
    them instead of returning an untransformed sample.
    """
    # torchvision is optional, and no instance of its classes can exist before it is imported.
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    explicit_indices = []
    candidates = {}
    for index, (value, key) in enumerate(leaves):
        if tv_tensors and isinstance(value, tv_tensors.TVTensor):
            if isinstance(value, tv_tensors.Image | tv_tensors.Video):
                explicit_indices.append(index)
        elif not isinstance(value, Tensor | Image.Image | np.ndarray) or _ANNOTATION_KEY.search(key or ""):
            continue
        elif key == "image" or (isinstance(value, Image.Image) and value.mode in COLOR_MODES):
            explicit_indices.append(index)
        else:
            candidates[index] = value
    if explicit_indices or not candidates:
        return explicit_indices
    return [min(candidates, key=lambda index: _rank_candidate(candidates[index]))]


def _rank_candidate(value: Tensor | Image.Image | np.ndarray) -> int:
    """Return a lower rank for a value that is more likely to be the image than a label or a mask."""
    if isinstance(value, Image.Image):
        return 2
    has_color_axis = value.ndim >= 3 and (value.shape[-3] in (3, 4) or value.shape[-1] in (3, 4))
    if not has_color_axis:
        return 3
    return 0 if isinstance(value, Tensor) else 1

from collections import UserDict, namedtuple

import numpy as np
import pytest
from helpers.slides import create_tissue_image
from PIL import Image

import wsinorm
from wsinorm import WsinormError

torch = pytest.importorskip("torch")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
from torchvision.transforms import v2  # noqa: E402

from wsinorm.torch import Augment, Normalize  # noqa: E402

RGB = create_tissue_image(200, 160).copy()
IMAGE = torch.from_numpy(RGB).permute(2, 0, 1)
MASK = (RGB[..., 1] < 128).astype(np.uint8)
Sample = namedtuple("Sample", ["image", "target"])
ANNOTATIONS = {
    "tv_tensors mask": tv_tensors.Mask(MASK),
    "three-class mask": tv_tensors.Mask(np.stack([MASK] * 3)),
    "Pillow mask": Image.fromarray(MASK),
    "palette mask": Image.fromarray(MASK).convert("P"),
    "array mask": MASK,
    "plain tensor mask": torch.from_numpy(MASK)[None],
    "boxes": tv_tensors.BoundingBoxes([[0, 0, 9, 9]], format="XYXY", canvas_size=(160, 200)),
    "str": "tumor",
    "None": None,
    "int": 1,
    "tensor": torch.tensor([0.0, 1.0, 0.0]),
}


@pytest.fixture(scope="module")
def expected():
    return torch.from_numpy(wsinorm.normalize(RGB)).permute(2, 0, 1)


@pytest.mark.parametrize("annotation", ANNOTATIONS.values(), ids=ANNOTATIONS)
def test_annotation_is_passed_through_in_any_structure(annotation, expected):
    module = Normalize()
    for image, result in (module(IMAGE, annotation), module([IMAGE, annotation]), module(annotation, IMAGE)[::-1]):
        assert torch.equal(image, expected)
        assert result is annotation
    nested = module(Sample({"pixels": IMAGE}, {"objects": [annotation]}))
    assert isinstance(nested, Sample)
    assert torch.equal(nested.image["pixels"], expected)
    assert nested.target["objects"][0] is annotation


@pytest.mark.parametrize("image", [IMAGE, tv_tensors.Image(IMAGE), tv_tensors.Video(IMAGE[None]), Image.fromarray(RGB)])
def test_compose_returns_the_same_types_as_torchvision(image):
    sample = (image, ANNOTATIONS["tv_tensors mask"], ANNOTATIONS["boxes"], "tumor", None)
    actual = v2.Compose([Normalize(), Augment(), v2.RandomHorizontalFlip(1)])(*sample)
    reference = v2.RandomHorizontalFlip(1)(*sample)
    assert list(map(type, actual)) == list(map(type, reference))
    assert not np.array_equal(actual[0], reference[0])
    assert torch.equal(actual[1], reference[1])
    assert torch.equal(actual[2], reference[2])


def test_only_first_plain_tensor_is_an_image(expected):
    other = IMAGE.clone()
    assert Normalize()(IMAGE, other)[1] is other
    plain, explicit = Normalize()(other, tv_tensors.Image(IMAGE))
    assert plain is other
    assert torch.equal(explicit, expected)


@pytest.mark.parametrize("mapping_type", [dict, UserDict, type("CustomDict", (dict,), {})])
def test_dictionary_keys_select_the_image(mapping_type, expected):
    color_mask = Image.fromarray(RGB)
    result = Normalize()(mapping_type(weights=IMAGE, mask=color_mask, image=IMAGE))
    assert result["weights"] is IMAGE
    assert result["mask"] is color_mask
    assert torch.equal(result["image"], expected)


def test_images_of_one_sample_share_random_parameters():
    first, second = Augment()(tv_tensors.Image(IMAGE), tv_tensors.Image(IMAGE))
    assert torch.equal(first, second)
    assert not torch.equal(first, IMAGE)


def test_array_image_with_label_is_rejected():
    with pytest.raises(WsinormError, match=r"call wsinorm\.normalize"):
        Normalize()(RGB, torch.tensor(1))


@pytest.mark.parametrize("module_type", [Normalize, Augment])
def test_positional_profile_is_rejected(module_type):
    profile = wsinorm.fit(RGB)
    for source in (profile, [profile], (None, profile)):
        with pytest.raises(WsinormError, match="source is keyword-only"):
            module_type()(IMAGE, source)
    assert module_type()({"image": IMAGE, "profile": profile}, source=profile)["profile"] is profile


class MetadataTensor(torch.Tensor):
    """Like MONAI's MetaTensor, this keeps metadata in instance attributes, which `as_subclass` does not copy."""


@pytest.mark.parametrize("module_type", [Normalize, Augment])
def test_tensor_subclass_keeps_a_copy_of_its_metadata(module_type):
    image = IMAGE.as_subclass(MetadataTensor)
    image.meta = {"location": [256, 128]}
    image.applied_operations = [{"class": "Flip"}]
    result = module_type()({"image": image})["image"]
    assert type(result) is MetadataTensor
    assert result.meta == {"location": [256, 128]}
    assert result.applied_operations == [{"class": "Flip"}]
    assert result.applied_operations is not image.applied_operations
    assert not torch.equal(result, image)

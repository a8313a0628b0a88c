"""The values, dtypes and devices of `Normalize` and `Augment`."""

import numpy as np
import pytest
from helpers.slides import create_tissue_image
from PIL import Image

import wsinorm
from wsinorm import UnsupportedInputError, WsinormWarning
from wsinorm.engine.augmentation import create_random_stain_map
from wsinorm.methods import METHODS, create_color_function
from wsinorm.methods.phantom import draw_phantom

torch = pytest.importorskip("torch")
from wsinorm.torch import Augment, Normalize  # noqa: E402
from wsinorm.torch.device_lut import apply_color_functions  # noqa: E402

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
RGB = np.stack([create_tissue_image(200, 160, seed, strength=0.6 + 0.3 * seed) for seed in range(3)])
BATCH = torch.from_numpy(RGB).permute(0, 3, 1, 2).contiguous()


def to_rgb_array(images):
    """Convert a tensor (..., 3, height, width) of any dtype to a uint8 array (..., height, width, 3)."""
    images = images.cpu().movedim(-3, -1)
    if images.dtype != torch.uint8:
        images = (images.double() * 255).round().byte()
    return images.numpy()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("method", ["rfcc", "macenko"])
def test_normalize_matches_numpy_and_keeps_dtype_and_device(device, dtype, method):
    images = BATCH if dtype == torch.uint8 else (BATCH / 255).to(dtype)
    images = images.to(device)
    original_images = images.clone()
    module = Normalize("dark", method)
    profiles = [wsinorm.fit(rgb, method) for rgb in RGB]
    for source in (None, profiles[0], profiles[::-1]):
        expected = wsinorm.normalize(RGB, "dark", source or "each", method)
        for memory_format in (torch.contiguous_format, torch.channels_last):
            result = module(images.contiguous(memory_format=memory_format), source=source)
            assert result.dtype == dtype
            assert result.device == images.device
            assert result.is_contiguous()
            assert np.array_equal(to_rgb_array(result), expected)
    assert torch.equal(module(images[1]), module(images)[1])
    assert torch.equal(images, original_images)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_device_implementation_matches_each_color_function(device):
    colors = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    functions = [create_color_function(wsinorm.fit(RGB[0], name), wsinorm.fit(RGB[2], name)) for name in METHODS]
    profile = wsinorm.fit(RGB[0])
    functions.append(create_random_stain_map(profile.stains, profile.white, 1.0, np.random.default_rng(0)))
    functions.append(None)
    images = torch.from_numpy(colors).permute(2, 0, 1).expand(len(functions), -1, -1, -1).to(device)
    results = to_rgb_array(apply_color_functions(images, functions))
    for function, result in zip(functions, results, strict=True):
        expected = colors if function is None else function(colors.reshape(-1, 3)).reshape(colors.shape)
        assert np.array_equal(result, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_patch_with_another_stain_passes_unchanged_with_warning(device):
    immunostain = torch.from_numpy(draw_phantom((200, 160), "hdab").image).permute(2, 0, 1)
    # Dividing by 255.5 gives floats that would change if they were rounded to 8 bits.
    images = (torch.stack([immunostain, BATCH[0]]) / 255.5).to(device)
    with pytest.warns(WsinormWarning, match="passes unchanged, because this looks like an immunostain"):
        result = Normalize()(images)
    assert torch.equal(result[0], images[0])
    assert not torch.equal(result[1], images[1])

    degenerate_batches = (images[:0], images[:, :, :1, :1], torch.zeros_like(images), torch.ones_like(images))
    for module in (Normalize(), Augment()):
        for batch in degenerate_batches:
            assert module(batch).shape == batch.shape


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (BATCH.permute(0, 2, 3, 1), "Pass RGB as"),
        (BATCH.float(), "outside the range 0 to 1"),
        (BATCH / 64 - 2, "before torchvision's Normalize"),
        (BATCH * torch.nan, "outside the range 0 to 1"),
        (BATCH.long(), "Pass uint8"),
        (RGB, "call wsinorm.normalize"),
    ],
)
def test_unsupported_input_is_rejected(images, message):
    with pytest.raises(UnsupportedInputError, match=message):
        Normalize()(images)


def test_transforms_compose_with_torchvision():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    pipeline = v2.Compose(
        [v2.ToImage(), Normalize(), Augment(0), v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, True)]
    )
    normalized = wsinorm.normalize(RGB[0])
    expected = normalized[:, ::-1]
    mask = tv_tensors.Mask(BATCH[0, 0])
    image, flipped_mask = pipeline(Image.fromarray(RGB[0]), mask)
    assert isinstance(image, tv_tensors.Image)
    assert np.array_equal(to_rgb_array(image), expected)
    assert torch.equal(flipped_mask, mask.flip(-1))
    assert np.array_equal(to_rgb_array(pipeline({"image": BATCH[0], "label": 1})["image"]), expected)
    assert np.array_equal(Normalize()(Image.fromarray(RGB[0])), normalized)


@pytest.mark.parametrize("device", DEVICES)
def test_augment_is_reproducible_and_preserves_background(device):
    identical_images = BATCH[[0, 0]]
    torch.manual_seed(0)
    first = Augment()(identical_images.to(device))
    second = Augment()(identical_images.to(device))
    torch.manual_seed(0)
    assert torch.equal(Augment()(identical_images), first.cpu())
    assert not torch.equal(first, second)
    assert not torch.equal(first[0], first[1])
    assert np.median(to_rgb_array(first)[0, :4], (0, 1)) == pytest.approx((238, 234, 228), abs=1)


def test_augment_samples_references_from_the_cohort(tmp_path):
    references = [wsinorm.fit(rgb) for rgb in RGB[1:]]
    blank_profile = wsinorm.fit(np.full((64, 64, 3), 235, np.uint8))
    for index, profile in enumerate([*references, blank_profile]):
        profile.save(tmp_path / f"{index}.json")
    expected = {wsinorm.normalize(RGB[0], reference).tobytes() for reference in references}
    for cohort, source in ((references, wsinorm.fit(RGB[0])), (tmp_path, None)):
        module = Augment(generator=torch.Generator().manual_seed(0), cohort=cohort)
        results = to_rgb_array(module(BATCH[[0] * 16], source=source))
        assert {rgb.tobytes() for rgb in results} == expected
    assert to_rgb_array(Augment(0.3, cohort=references)(BATCH[0])).tobytes() not in expected

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
from helpers.slides import create_tissue_image

torch = pytest.importorskip("torch")
from wsinorm.torch import Augment  # noqa: E402

IMAGE = torch.from_numpy(create_tissue_image(64, 64).copy()).permute(2, 0, 1)
COPY_FUNCTIONS = {"deepcopy": copy.deepcopy, "pickle": lambda module: pickle.loads(pickle.dumps(module))}


def create_augment(seed=0):
    return Augment(generator=torch.Generator().manual_seed(seed))


def load_two_epochs(module, start_method):
    """Return the bytes of 8 augmented copies of IMAGE: 2 for each of 2 workers in each of 2 epochs."""
    loader = torch.utils.data.DataLoader(
        [IMAGE] * 4, batch_size=None, collate_fn=module, num_workers=2, multiprocessing_context=start_method
    )
    return [image.numpy().tobytes() for _ in range(2) for image in loader]


@pytest.mark.parametrize(
    "start_method",
    ["fork", pytest.param("forkserver", marks=pytest.mark.slow), pytest.param("spawn", marks=pytest.mark.slow)],
)
def test_generator_seed_determines_distinct_draws_under_each_start_method(start_method):
    torch.manual_seed(1)
    images = load_two_epochs(create_augment(), start_method)
    torch.manual_seed(2)
    assert len(set(images)) == 8
    assert images == load_two_epochs(create_augment(), "fork")
    assert set(images).isdisjoint(load_two_epochs(create_augment(seed=1), "fork"))


def test_global_seed_determines_distinct_draws_without_generator():
    torch.manual_seed(0)
    images = load_two_epochs(Augment(), "fork")
    torch.manual_seed(0)
    assert len(set(images)) == 8
    assert images == load_two_epochs(Augment(), "fork")


@pytest.mark.parametrize("copy_module", COPY_FUNCTIONS.values(), ids=COPY_FUNCTIONS)
def test_copy_continues_the_sequence_independently(copy_module):
    original = create_augment()
    original(IMAGE)
    duplicate = copy_module(original)
    assert torch.equal(duplicate(IMAGE), original(IMAGE))
    images = load_two_epochs(duplicate, "fork")
    assert len(set(images)) == 8
    assert images == load_two_epochs(original, "fork")


def test_shared_generator_stays_shared_when_sent_to_a_worker():
    generator = torch.Generator().manual_seed(0)
    first, second = pickle.loads(ForkingPickler.dumps([Augment(generator=generator), Augment(generator=generator)]))
    assert not torch.equal(first(IMAGE), second(IMAGE))

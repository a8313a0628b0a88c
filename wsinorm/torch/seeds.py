"""Random seeds from a torch.Generator that differ between DataLoader workers and epochs."""

import os
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler

import torch
from torch.utils.data import get_worker_info

MAX_WORKERS = 1024


class WorkerStartCounter:
    """Count in shared memory how often each DataLoader worker index has started.

    Every worker of every epoch receives a copy of the same generator state, so the state alone would repeat.
    """

    def __init__(self, counts: torch.Tensor | None = None) -> None:
        if counts is None:
            counts = torch.zeros(MAX_WORKERS, dtype=torch.int64, device="cpu")
        self._counts = counts.share_memory_()
        self._entropy_by_pid: dict[int, list[int]] = {}

    def __reduce__(self) -> tuple[type[WorkerStartCounter], tuple[torch.Tensor]]:
        # multiprocessing keeps the tensor shared. pickle and deepcopy make a private copy, which __init__ shares again.
        return type(self), (self._counts,)

    def get_entropy(self) -> list[int]:
        """Return the worker's index and start count, or an empty list outside a DataLoader worker."""
        worker = get_worker_info()
        if worker is None:
            return []
        pid = os.getpid()
        if pid not in self._entropy_by_pid:
            index = worker.id % MAX_WORKERS
            self._counts[index] += 1
            self._entropy_by_pid[pid] = [worker.id, int(self._counts[index])]
        return self._entropy_by_pid[pid]


def _reduce_generator(generator: torch.Generator) -> tuple[Callable[..., torch.Generator], tuple[str, bytes]]:
    return _rebuild_generator, (str(generator.device), generator.get_state().numpy().tobytes())


def _rebuild_generator(device: str, state: bytes) -> torch.Generator:
    generator = torch.Generator(device)
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    return generator


# Generator.__reduce__ returns a temporary tensor. multiprocessing sends it as a shared-memory file descriptor, which is
# closed before a spawned or forkserver worker receives it. A registered reducer, unlike __getstate__ on the module,
# also keeps a generator that several transforms share as one object.
ForkingPickler.register(torch.Generator, _reduce_generator)

"""Picklable references to slides, which each worker opens through its own cache."""

import os
import socket
import threading
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from wsinorm._utils.cache import SharedLRUCache
from wsinorm.errors import InputError, InputNotFoundError
from wsinorm.io import storage
from wsinorm.io.file_types import IMAGE_SUFFIXES, TIFF_SUFFIXES
from wsinorm.io.identity import InputIdentity, InputSnapshot
from wsinorm.io.readers.registry import open_slide
from wsinorm.io.readers.slide import ArraySlide, Slide

#: A data loader that shuffles patches revisits each slide, so slides stay open up to this memory budget.
OPEN_SLIDES_BYTES = 1 << 28
#: A plain image is held entirely in memory.
MAX_OPEN_IMAGES = 2
#: A pinned slide in one local file is checked for changes on every read. Checking any other slide is slow, so the
#: check is repeated only after this multiple of its duration.
CHECK_INTERVAL_FACTOR = 100
SINGLE_FILE_SUFFIXES = (".svs", ".ndpi", ".scn", ".bif", ".czi", *TIFF_SUFFIXES, *IMAGE_SUFFIXES)
LOCK_STRIPE_COUNT = 64

_slide_cache = SharedLRUCache(OPEN_SLIDES_BYTES)
_image_cache = SharedLRUCache(MAX_OPEN_IMAGES, lambda image: 1)
_last_checks = SharedLRUCache(100_000, lambda check: 1)
#: Locks by process ID and stripe, so that threads open different slides concurrently, and the same slide only once.
_open_locks: dict[tuple[int, int], threading.Lock] = {}


class _IdentityCheck(NamedTuple):
    """A successful check that a pinned slide is unchanged."""

    #: None unless the slide is a single local file.
    file_state: tuple[int, ...] | None
    #: In seconds of `time.monotonic`.
    valid_until: float

    def is_valid(self, file_state: tuple[int, ...] | None, current_time: float) -> bool:
        if file_state:
            return file_state == self.file_state
        return current_time < self.valid_until


@dataclass(frozen=True)
class SlideRef:
    """A slide's path with the arguments of `open_slide`. Unlike an open slide, it can be sent to a worker."""

    path: str
    #: `InputSnapshot.cache_key`, so that a replaced file never gets the handle of the previous one.
    cache_key: str
    source_mpp: float | None = None
    icc: bool = False
    scene: int | None = None
    #: Set by `pin`, for a reference that outlives the call that fitted its slide.
    identity: InputIdentity | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_path(
        cls, path: storage.PathOrUrl, source_mpp: float | None = None, icc: bool = False, scene: int | None = None
    ) -> SlideRef:
        """Return a reference to the slide that is at `path` now."""
        snapshot = InputSnapshot.from_path(path)
        return cls(snapshot.path, snapshot.cache_key, source_mpp, icc, scene)

    def pin(self) -> SlideRef:
        """Return a copy whose `open` raises `InputError` once the file's content has changed."""
        snapshot = InputSnapshot.from_path(self.path)
        return replace(self, cache_key=snapshot.cache_key, identity=snapshot.compute_identity())

    def open_uncached(self) -> Slide:
        """Open the slide without using the cache."""
        if not storage.is_url(self.path) and not storage.exists(self.path):
            raise InputNotFoundError(
                f"{self.path}: a worker on {socket.gethostname()} cannot see this file. "
                "Mount it at the same path on every worker."
            )
        return open_slide(self.path, source_mpp=self.source_mpp, icc=self.icc, scene=self.scene)

    def open(self) -> Slide:
        """Return the slide from this process's bounded cache, and open it if it is not there."""
        if self.identity:
            self._check_unchanged(self.identity)
        slide = _slide_cache.get(self)
        if slide is not None:
            return slide
        lock_key = (os.getpid(), hash(self) % LOCK_STRIPE_COUNT)
        with _open_locks.setdefault(lock_key, threading.Lock()):
            slide = _slide_cache.get(self) or _image_cache.get(self)
            if slide is None:
                slide = self.open_uncached()
                cache = _image_cache if isinstance(slide, ArraySlide) else _slide_cache
                cache.add(self, slide)
            return slide

    def evict_from_cache(self) -> None:
        """Remove the open slide from this process's cache."""
        _slide_cache.discard(self)
        _image_cache.discard(self)

    def _check_unchanged(self, identity: InputIdentity) -> None:
        start_time = time.monotonic()
        last_check = _last_checks.get(self)
        file_state = _get_single_file_state(self.path)
        if last_check and last_check.is_valid(file_state, start_time):
            return
        snapshot = InputSnapshot.from_path(self.path)
        if not snapshot.matches(identity) and not _has_only_new_inode_state(snapshot, identity):
            raise InputError(
                f"{self.path}: the file has changed since it was fitted. Reopen it, or rebuild the dataset."
            )
        duration = time.monotonic() - start_time
        _last_checks.discard(self)
        _last_checks.add(self, _IdentityCheck(file_state, start_time + CHECK_INTERVAL_FACTOR * duration))


def _get_single_file_state(path: str) -> tuple[int, ...] | None:
    """Return the size, mtime, ctime and inode of a slide that is one local file, or None for any other slide."""
    if storage.is_url(path) or not path.lower().endswith(SINGLE_FILE_SUFFIXES):
        return None
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def _has_only_new_inode_state(snapshot: InputSnapshot, identity: InputIdentity) -> bool:
    """Return whether only a large slide's ctime or inode changed. A chmod or a backup must not end a training run."""
    return identity.digest is None and snapshot.revision == identity.revision and snapshot.matches_sample(identity)

"""A thread-safe and fork-safe wrapper of `cachetools.LRUCache`."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

from cachetools import LRUCache

_instances: weakref.WeakSet[SharedLRUCache] = weakref.WeakSet()


class SharedLRUCache:
    """A size-bounded LRU cache that threads, finalizers and forked processes can all use.

    Parameters
    ----------
    capacity : int
        The maximum total size of the values. A single value that exceeds it is cached, and evicts the others.
    get_size : callable
        Returns the size of a value, in the unit of `capacity`. By default, that is its `nbytes`.
    """

    def __init__(self, capacity: int, get_size: Callable[[Any], int] = attrgetter("nbytes")) -> None:
        self.capacity = capacity
        # LRUCache would reject a value that is larger than its capacity.
        self._entries: LRUCache[Hashable, Any] = LRUCache(capacity, lambda value: min(get_size(value), capacity))
        # The garbage collector can run a finalizer that calls `discard` in the middle of any other call. So the lock
        # is reentrant, and, because LRUCache is not, such a key is queued until the current update has finished.
        self._lock = threading.RLock()
        self._is_updating = False
        self._keys_to_discard: list[Hashable] = []
        _instances.add(self)

    def get(self, key: Hashable) -> Any:
        """Return the value for `key` and mark it as most recently used, or return None."""
        with self._lock:
            try:
                return self._entries[key]  # On a hit, this is faster than LRUCache.get, which tests membership first.
            except KeyError:
                return None

    def add[Value](self, key: Hashable, value: Value) -> Value:
        """Cache `value`, unless `key` is already present. Return `value` in either case."""
        with self._lock:
            self._is_updating = True
            try:
                if key not in self._entries:
                    self._entries[key] = value
            finally:
                self._finish_update()
        return value

    def discard(self, key: Hashable) -> None:
        """Remove `key` if it is present."""
        with self._lock:
            self._keys_to_discard.append(key)
            if not self._is_updating:
                self._is_updating = True
                self._finish_update()

    def _finish_update(self) -> None:
        try:
            while self._keys_to_discard:
                self._entries.pop(self._keys_to_discard.pop(), None)
        finally:
            self._is_updating = False

    def _recover_after_fork(self) -> None:
        """Replace the lock and rebuild the entries, if a thread of the parent process was using them."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return
        self._lock = threading.RLock()
        previous_entries = self._entries
        self._entries = LRUCache(self.capacity, previous_entries.getsizeof)
        self._entries.update(previous_entries)
        self._finish_update()


def _recover_caches_after_fork() -> None:
    for cache in _instances:
        cache._recover_after_fork()


if hasattr(os, "register_at_fork"):  # Another thread may hold a lock when a DataLoader forks.
    os.register_at_fork(after_in_child=_recover_caches_after_fork)

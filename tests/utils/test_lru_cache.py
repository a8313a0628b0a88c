"""SharedLRUCache: eviction, and use from threads, finalizers and forked processes."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from wsinorm._utils.cache import SharedLRUCache


def get_values(cache, keys):
    return [cache.get(key) for key in keys]


def test_least_recently_used_value_is_evicted_first():
    cache = SharedLRUCache(4, len)
    cache.add("a", "11")
    cache.add("b", "22")
    cache.get("a")
    cache.add("c", "3")
    assert get_values(cache, "abc") == ["11", None, "3"]


def test_value_larger_than_capacity_is_cached_until_the_next_addition():
    cache = SharedLRUCache(4, len)
    cache.add("a", "1")
    cache.add("b", "22222")
    assert get_values(cache, "ab") == [None, "22222"]
    cache.add("c", "3")
    assert get_values(cache, "bc") == [None, "3"]


def test_existing_key_keeps_its_value_until_discarded():
    cache = SharedLRUCache(4, len)
    cache.add("a", "1")
    assert cache.add("a", "2") == "2"
    assert cache.get("a") == "1"
    cache.discard("a")
    cache.discard("a")
    assert cache.get("a") is None


def test_discard_from_a_finalizer_during_eviction_is_applied():
    cache = SharedLRUCache(2, lambda value: 1)

    class DiscardingValue:
        def __del__(self):
            cache.discard("b")

    cache.add("a", DiscardingValue())
    cache.add("b", 2)
    cache.add("c", 3)
    assert get_values(cache, "abc") == [None, None, 3]


def test_concurrent_updates_respect_the_capacity():
    cache = SharedLRUCache(10, lambda value: 1)

    def update_cache(offset):
        for index in range(2000):
            key = (index + offset) % 50
            cache.add(key, key)
            assert cache.get(key) in (key, None)
            cache.discard(key - 5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_cache, range(4)))
    assert get_values(cache, range(50)).count(None) >= 40


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_fork_during_an_update_leaves_the_cache_usable_in_the_child():
    update_started = threading.Event()
    child_finished = threading.Event()

    def get_size(value):
        if value == "blocking":
            update_started.set()
            child_finished.wait(60)
        return 1

    def check_cache():
        assert cache.get("a") == "first"
        cache.discard("a")
        assert cache.get("a") is None
        for key in "cde":
            cache.add(key, key)
        assert get_values(cache, "cde") == [None, "d", "e"]

    cache = SharedLRUCache(2, get_size)
    cache.add("a", "first")
    thread = threading.Thread(target=cache.add, args=("b", "blocking"))
    thread.start()
    update_started.wait(60)
    child = multiprocessing.get_context("fork").Process(target=check_cache, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    child_finished.set()
    thread.join()
    assert child.exitcode == 0

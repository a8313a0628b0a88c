"""Batching, tree reduction and back pressure in the Executor interface."""

import threading
from contextlib import closing

import numpy as np
import pytest
from helpers.slides import create_tissue_image

import wsinorm
from wsinorm.color.pixels import Pixels
from wsinorm.engine import fit
from wsinorm.executors.base import MERGE_FAN_IN, ThreadExecutor
from wsinorm.io.readers.slide import ArraySlide
from wsinorm.methods.settings import FitSettings
from wsinorm.sampling.statistics import HALO, compute_tile_statistics


class RecordingExecutor(ThreadExecutor):
    """Runs on two threads, but reports `slot_count` slots. Counts what is submitted."""

    def __init__(self, slot_count):
        super().__init__(2)
        self.reported_slot_count = slot_count
        self.submitted_count = 0
        self.peak_in_flight = 0

    @property
    def slot_count(self):
        return self.reported_slot_count

    def submit(self, name, function, *arguments, inputs=()):
        self.submitted_count += 1
        self.peak_in_flight = max(self.peak_in_flight, len(self._in_flight) + 1)
        return super().submit(name, function, *arguments, inputs=inputs)


@pytest.mark.parametrize("item_count", [1, 8, 63, 64, 700])
def test_map_reduce_merges_each_item_once_in_a_tree(item_count):
    fan_ins = []

    def merge_sums(*partial_sums):
        fan_ins.append(len(partial_sums))
        return sum(partial_sums)

    with closing(ThreadExecutor(3)) as executor:
        unmerged_tasks = executor.map_reduce("sum", int, (), range(item_count), merge_sums)
        total = executor.run_task("sum", lambda *partial_sums: sum(partial_sums), inputs=unmerged_tasks)
    assert total == item_count * (item_count - 1) // 2
    assert set(fan_ins) <= {MERGE_FAN_IN}
    assert len(unmerged_tasks) < 3 * MERGE_FAN_IN


@pytest.mark.parametrize(
    ("slot_count", "item_count", "expected_task_count"), [(2, 300, 300), (500, 300, 300), (500, 8000, 500)]
)
def test_large_cluster_batches_items_unless_slots_would_be_idle(slot_count, item_count, expected_task_count):
    with closing(RecordingExecutor(slot_count)) as executor:
        results = dict(executor.map_unordered("add", int.__add__, (7,), range(item_count)))
    assert results == {item: item + 7 for item in range(item_count)}
    assert executor.submitted_count == expected_task_count


def test_tasks_in_flight_are_bounded_across_slides():
    slot_count = 2
    with closing(RecordingExecutor(slot_count)) as executor:

        def process_slide():
            list(executor.map_unordered("abs", abs, (), range(300)))

        threads = [threading.Thread(target=process_slide) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert slot_count < executor.peak_in_flight <= 2 * slot_count + 1 + len(threads)


@pytest.mark.slow
def test_reduced_statistics_equal_those_of_the_whole_image(monkeypatch):
    slide = ArraySlide(Pixels(np.tile(create_tissue_image(), (5, 5, 1))))
    reduced_statistics = []
    fit_profile = fit.fit_profile

    def record_statistics(statistics, *arguments):
        reduced_statistics.append(statistics)
        return fit_profile(statistics, *arguments)

    monkeypatch.setattr(fit, "fit_profile", record_statistics)
    monkeypatch.setattr(fit, "MAX_TASK_PIXELS", 1)
    wsinorm.fit(slide.pixels.rgb, survey="all")

    region = slide.size.region
    masks = fit.compute_tissue_masks(slide)
    config = FitSettings(survey="all").sampling_config
    assert reduced_statistics == [compute_tile_statistics(slide.read(region.pad(HALO)), region, masks, config)]

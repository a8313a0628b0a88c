"""A cohort is inspected, normalized, killed and edited at random. Every output that is `done` must be right."""

import csv
import os
import shutil
import signal
import tempfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from helpers.faults import run_until_failure
from helpers.slides import create_tissue_image, read_output_levels, write_slide
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import wsinorm
from wsinorm.cli import main
from wsinorm.engine.summary import Summary
from wsinorm.errors import ReferenceMismatchError

FILE_NAMES = ("a", "b", "c")
OUTPUT_NAMES = ("x", "y", "z")
REFERENCES = ("default", "dark")
FIXED_MTIME_NS = 10**18
run_options = st.fixed_dictionaries(
    {
        "reference": st.sampled_from(REFERENCES),
        "mpp": st.sampled_from([None, None, 1.0]),
        "overwrite": st.booleans(),
        "use_inspection": st.booleans(),
        "part": st.sampled_from([(1, 1), (1, 1), (1, 2), (2, 2)]),
    }
)


def write_version(path, version):
    """Write a slide whose size and mtime are the same for every `version`."""
    write_slide(path, create_tissue_image(160, 128, version, strength=0.6 + 0.15 * version), tile=64, compression=None)
    os.utime(path, ns=(FIXED_MTIME_NS, FIXED_MTIME_NS))


@cache
def compute_fresh_output(version, reference, mpp):
    with tempfile.TemporaryDirectory() as directory:
        write_version(f"{directory}/slide.tiff", version)
        wsinorm.normalize_slide(f"{directory}/slide.tiff", f"{directory}/fresh.zarr", reference, mpp=mpp, workers=1)
        return read_output_levels(f"{directory}/fresh.zarr")[0]


class Cohort(RuleBasedStateMachine):
    checked_count = 0
    killed_count = 0

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.output_directory = self.root / "out"
        self.input_directory = self.root / "in0"
        self.input_directory.mkdir()
        #: The version of the slide at each path.
        self.versions = {}
        for version, file_name in enumerate(FILE_NAMES):
            self.replace_input(file_name, version)
        #: The manifest: each output's file name and own reference.
        self.rows = {name: (file_name, "") for name, file_name in zip(OUTPUT_NAMES, FILE_NAMES, strict=True)}
        #: The (own reference, mpp) that an output may have: its last finished run's, or a later killed run's.
        self.requests = {name: set() for name in OUTPUT_NAMES}

    def teardown(self):
        shutil.rmtree(self.root)

    @initialize()
    def normalize_first(self):
        self.normalize(
            {"reference": "default", "mpp": None, "overwrite": False, "use_inspection": False, "part": (1, 1)}
        )

    @rule(file_name=st.sampled_from(FILE_NAMES), version=st.integers(0, 3))
    def replace_input(self, file_name, version):
        path = self.input_directory / f"{file_name}.tiff"
        write_version(path, version)
        self.versions[str(path)] = version

    @rule()
    def copy_inputs(self):
        copy = self.root / f"in{len(self.versions)}"
        shutil.copytree(self.input_directory, copy, copy_function=shutil.copyfile)
        for path in copy.iterdir():
            self.versions[str(path)] = self.versions[str(self.input_directory / path.name)]
        self.input_directory = copy

    @rule(
        name=st.sampled_from(OUTPUT_NAMES),
        file_name=st.sampled_from(FILE_NAMES),
        reference=st.sampled_from(["", *REFERENCES]),
    )
    def edit_row(self, name, file_name, reference):
        self.rows[name] = file_name, reference

    @rule(name=st.sampled_from(OUTPUT_NAMES[1:]))
    def delete_row(self, name):
        self.rows.pop(name, None)

    @rule()
    def inspect(self):
        assert (
            main(["inspect", "--manifest", self.write_manifest(), "-o", str(self.root / "qc"), "--workers", "1"]) == 0
        )

    @rule(options=run_options)
    def normalize(self, options):
        with suppress(ReferenceMismatchError):
            outcomes = self.create_job(**options)()
            for outcome in outcomes:
                name = Path(outcome.output).stem
                self.requests[name] = {(self.rows[name][1], options["mpp"])}
                assert outcome.status != "failed" or not options["overwrite"], outcome.cause
            rows = self.read_summary()
            for outcome in outcomes:
                assert (rows[Path(outcome.output).name]["status"] == "done") == (outcome.status != "failed")
            self.check_rows((row["name"], row["status"], row["input"]) for row in rows.values())

    @rule(options=run_options, step=st.integers(0, 60))
    def kill(self, options, step):
        exit_status = run_until_failure(self.create_job(**options), str(self.output_directory), step, "kill")
        if exit_status == -signal.SIGKILL:
            Cohort.killed_count += 1
        for name, (_, reference) in self.rows.items():
            self.requests[name].add((reference, options["mpp"]))

    @invariant()
    def check_done_outputs(self):
        rows = Summary(str(self.output_directory)).compute_rows()
        self.check_rows((row.name, row.status, row.input) for row in rows)

    def check_rows(self, rows):
        for file_name, status, input_path in rows:
            if status != "done":
                continue
            directory_reference = wsinorm.Profile.load(self.output_directory / "reference.json")
            actual = read_output_levels(self.output_directory / file_name)[0]
            candidates = [
                compute_fresh_output(self.versions[input_path], own_reference or directory_reference, mpp)
                for own_reference, mpp in self.requests[Path(file_name).stem]
            ]
            assert any(np.array_equal(actual, expected) for expected in candidates), file_name
            Cohort.checked_count += 1

    def write_manifest(self):
        lines = [f"{self.input_directory}/{file}.tiff,{name},{own}" for name, (file, own) in self.rows.items()]
        manifest = self.root / "manifest.csv"
        manifest.write_text("\n".join(["path,name,wsinorm_reference", *lines]))
        return str(manifest)

    def create_job(self, use_inspection, **options):
        """Return a picklable function that normalizes the cohort."""
        inspection = self.root / "qc"
        profiles = inspection if use_inspection and inspection.exists() else None
        manifest = self.write_manifest()
        return partial(
            wsinorm.normalize_cohort,
            [],
            self.output_directory,
            manifest=manifest,
            profiles=profiles,
            workers=1,
            **options,
        )

    def read_summary(self):
        with open(self.output_directory / "summary.csv", newline="") as file:
            return {row["name"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_every_done_output_equals_a_fresh_run():
    configuration = settings(
        max_examples=int(os.environ.get("WSINORM_EXAMPLE_COUNT", 25)),
        stateful_step_count=16,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(Cohort), settings=configuration)
    assert Cohort.checked_count > 100
    assert Cohort.killed_count > 0

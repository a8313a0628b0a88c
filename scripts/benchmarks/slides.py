"""Benchmark whole commands on whole slides: slides.py [PART...] [--source SMALL_SLIDE] [--slide SLIDE]...

peers    to Zarr and to SVS, against baselines.py, on a 2 GPx slide and on each --slide
memory   peak memory at 1 and at 10 GPx
formats  JPEG 2000 and DICOM slides to SVS, against only decoding them
methods  each method on a 1 GPx slide, against the default
growth   separate and verify at 0.1 and at 1 GPx
start    --help and import, against importing NumPy
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from make_slide import make_slide
from timing import WSINORM_COMMAND, get_total_bytes, measure_command, measure_interleaved, print_measurements

import wsinorm
from wsinorm.methods import METHODS

BASELINE_COMMAND = [sys.executable, Path(__file__).with_name("baselines.py")]
DECODING_COMMAND = [sys.executable, Path(__file__).with_name("decoding.py")]


class SlideBenchmarks:
    """The benchmarks, with their generated slides and outputs in `directory`."""

    def __init__(self, directory, args):
        self.directory = directory
        self.args = args
        self.zarr_path = directory / "out.zarr"
        self.svs_path = directory / "out.svs"
        self.baseline_output_path = directory / "out"
        #: The median seconds, by comparison title and command name.
        self.results = {}

    def get_slide(self, gigapixels, kind="jpeg"):
        """Return the path of a generated slide, and create it on first use."""
        suffix = "" if kind == "dicom" else ".svs"
        path = self.directory / f"{gigapixels:g}-gpx-{kind}{suffix}"
        if not path.exists():
            make_slide(path, gigapixels, self.args.source, kind)
        return path

    def build_normalize_command(self, slide_path, *options, output_path=None):
        """Return the command that normalizes `slide_path`, by default to Zarr."""
        return [*WSINORM_COMMAND, "normalize", slide_path, "-o", output_path or self.zarr_path, *options]

    def compare_commands(self, title, commands, baseline, round_count=None):
        """Measure `commands`, then print and record the results."""
        output_paths = [self.zarr_path, self.svs_path, f"{self.svs_path}.wsinorm.json", self.baseline_output_path]
        measurements = measure_interleaved(commands, output_paths, round_count or self.args.rounds)
        print_measurements(title, measurements, baseline)
        self.results[title] = {name: measurement.seconds for name, measurement in measurements.items()}

    def compile_kernels(self, *options):
        """Normalize a small slide, so that no measured run includes compilation."""
        slide_path = self.get_slide(0.03)
        for output_path in (self.zarr_path, self.svs_path):
            measure_command(self.build_normalize_command(slide_path, "--overwrite", *options, output_path=output_path))

    def compare_baselines(self):
        """Compare time and output size with baselines.py."""
        for slide_path in (self.get_slide(2), *map(Path, self.args.slide)):
            commands = {
                name: [*BASELINE_COMMAND, name, slide_path, self.baseline_output_path]
                for name in ("rewrite", "numpy", "torchstain")
            }
            commands["wsinorm"] = self.build_normalize_command(slide_path)
            self.compare_commands(f"{slide_path.name} to Zarr", commands, "rewrite")
            measure_command(commands["rewrite"])  # Its output was deleted before wsinorm's last run.
            size_ratio = get_total_bytes(self.zarr_path) / get_total_bytes(self.baseline_output_path)
            print(f"  the Zarr's size is {size_ratio:.2f} x rewrite's")

            commands = {
                "vips": [*BASELINE_COMMAND, "vips", slide_path, self.baseline_output_path],
                "wsinorm": self.build_normalize_command(slide_path, output_path=self.svs_path),
            }
            self.compare_commands(f"{slide_path.name} to SVS", commands, "vips")
            size_ratio = get_total_bytes(self.svs_path) / get_total_bytes(slide_path)
            print(f"  the SVS's size is {size_ratio:.2f} x the slide's")

    def measure_memory(self):
        """Compare the peak memory at two slide sizes."""
        commands = {
            f"{size} GPx": self.build_normalize_command(self.get_slide(size), "--workers", 2) for size in (1, 10)
        }
        self.compare_commands("memory with two workers", commands, "1 GPx", round_count=1)

    def compare_formats(self):
        """Compare normalizing with only decoding."""
        for kind, gigapixels in (("jpeg2000", 0.5), ("dicom", 1)):
            slide_path = self.get_slide(gigapixels, kind)
            commands = {
                "decoding": [*DECODING_COMMAND, slide_path],
                "wsinorm": self.build_normalize_command(slide_path, output_path=self.svs_path),
            }
            self.compare_commands(slide_path.name, commands, "decoding")

    def compare_methods(self):
        """Compare the classical methods with the default."""
        methods = [method for method in METHODS if not method.startswith("rfcc-")]
        for method in methods:
            self.compile_kernels("--method", method)
        commands = {method: self.build_normalize_command(self.get_slide(1), "--method", method) for method in methods}
        self.compare_commands("methods", commands, "rfcc")

    def measure_scaling(self):
        """Compare `separate` and `verify` at two slide sizes."""
        slide_paths = {f"{size} GPx": self.get_slide(size) for size in (0.1, 1)}
        separate_commands = {
            name: [*WSINORM_COMMAND, "separate", path, "-o", self.zarr_path] for name, path in slide_paths.items()
        }
        self.compare_commands("separate", separate_commands, "0.1 GPx", round_count=1)
        verify_commands = {}
        for name, path in slide_paths.items():
            outcome = wsinorm.normalize_slide(path, self.directory / f"{name}.zarr", overwrite=True)
            verify_commands[name] = [*WSINORM_COMMAND, "verify", outcome.output]
        self.compare_commands("verify", verify_commands, "0.1 GPx")

    def measure_startup(self):
        """Compare the startup time with that of importing NumPy."""
        commands = {f"import {name}": [sys.executable, "-c", f"import {name}"] for name in ("numpy", "wsinorm")}
        commands["wsinorm --help"] = [*WSINORM_COMMAND, "--help"]
        self.compare_commands("start", commands, "import numpy", round_count=15)


BENCHMARKS = {
    "peers": SlideBenchmarks.compare_baselines,
    "memory": SlideBenchmarks.measure_memory,
    "formats": SlideBenchmarks.compare_formats,
    "methods": SlideBenchmarks.compare_methods,
    "growth": SlideBenchmarks.measure_scaling,
    "start": SlideBenchmarks.measure_startup,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(BENCHMARKS))
    parser.add_argument("--source", help="slide to crop the generated slides from (default: a phantom)")
    parser.add_argument("--slide", action="append", default=[], help="a tiled TIFF or SVS file to measure unchanged")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="cache the generated slides here between runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the times here, for plot.py")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = args.keep or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        benchmarks = SlideBenchmarks(directory, args)
        benchmarks.compile_kernels()
        for part in args.parts:
            BENCHMARKS[part](benchmarks)
    if args.json:
        args.json.write_text(json.dumps(benchmarks.results))


if __name__ == "__main__":
    main()

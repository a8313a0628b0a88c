"""Compare a network and its distilled model with the default method: learned.py [--slide SLIDE] [--model MODEL].

Each normalizes one slide to OME-Zarr. Speed does not depend on the weights, so without --model a network is trained
for a few steps.
"""

import argparse
import tempfile
from pathlib import Path

from make_slide import make_slide
from timing import WSINORM_COMMAND, measure_interleaved, print_measurements

from wsinorm.io.readers.registry import open_slide
from wsinorm.learned import Training, distil, train


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slide", type=Path, help="default: a slide generated from a phantom")
    parser.add_argument("--gigapixels", type=float, default=0.15, help="size of that slide (default: %(default)s)")
    parser.add_argument("--model", type=Path, help="a network trained at the slide's pixel size")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        slide_path = args.slide or make_slide(directory / "slide.svs", args.gigapixels)
        network_path = args.model or directory / "network.model"
        distilled_path = directory / "distilled.model"
        output_path = directory / "out.zarr"
        if not args.model:
            train(slide_path, slide_path, network_path, Training("ast", steps=20))
        distil(network_path, slide_path, distilled_path)

        command = [*WSINORM_COMMAND, "normalize", slide_path, "-o", output_path]
        commands = {
            "default": command,
            "distilled": [*command, "--model", distilled_path],
            "network": [*command, "--model", network_path],
        }
        measurements = measure_interleaved(commands, [output_path], args.rounds)
        print_measurements(f"{open_slide(slide_path).size.area / 1e6:.0f} MPx", measurements, baseline="default")


if __name__ == "__main__":
    main()

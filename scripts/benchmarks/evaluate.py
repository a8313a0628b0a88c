"""Measure the time and peak memory of `wsinorm evaluate` on N and on 10 N phantoms: evaluate.py [--images N]."""

import argparse
import tempfile
from pathlib import Path

from PIL import Image
from timing import WSINORM_COMMAND, measure_command, measure_interleaved, print_measurements

from wsinorm.methods.phantom import draw_phantom


def prepare_evaluation(directory, image_count):
    """Write the images and masks, and return the command that compares the default methods on them."""
    image_directory = directory / "images"
    mask_directory = directory / "masks"
    image_directory.mkdir(parents=True)
    mask_directory.mkdir()
    for seed in range(image_count):
        phantom = draw_phantom(512, strength=0.7 + seed % 7 / 10, seed=seed)
        Image.fromarray(phantom.image).save(image_directory / f"{seed}.png", compress_level=1)
        Image.fromarray(phantom.nuclei).save(mask_directory / f"{seed}.png")
    options = ["--masks", mask_directory, "-o", directory / "out", "--overwrite"]
    return [*WSINORM_COMMAND, "evaluate", image_directory, *options]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=12)
    args = parser.parse_args()
    baseline = f"{args.images} images"
    with tempfile.TemporaryDirectory() as directory:
        commands = {}
        for image_count in (args.images, 10 * args.images):
            commands[f"{image_count} images"] = prepare_evaluation(Path(directory, str(image_count)), image_count)
        measure_command(commands[baseline])  # Compiles the kernels, if this is the first run after installation.
        print_measurements("evaluate: five methods, 512 px", measure_interleaved(commands, round_count=1), baseline)


if __name__ == "__main__":
    main()

"""Measure the time and peak memory of `wsinorm classify apply` on a slide, and on one ten times as large.

Speed depends on which features are selected, but not on their weights, so the model is trained on a phantom.
"""

import argparse
import tempfile
from pathlib import Path

from make_slide import make_slide
from PIL import Image
from timing import WSINORM_COMMAND, measure_command, measure_interleaved, print_measurements

from wsinorm.classify.registry import CLASSIFIERS
from wsinorm.io.readers.registry import open_slide
from wsinorm.methods.phantom import draw_phantom


def train_classifier(directory, classifier):
    """Train `classifier` on a phantom, and return the model's path."""
    image_path = directory / "image.png"
    mask_path = directory / "masks/image.png"
    model_path = directory / "model"
    mask_path.parent.mkdir()
    phantom = draw_phantom(1024, noise=3)
    Image.fromarray(phantom.image).save(image_path)
    Image.fromarray(phantom.epithelium).save(mask_path)
    options = ["--classifier", classifier, "--source-mpp", 0.5]
    if classifier == "cnn":
        options += ["--steps", 50]
    measure_command([*WSINORM_COMMAND, "classify", "train", image_path, mask_path, "-o", model_path, *options])
    return model_path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megapixels", type=float, default=23, help="size of the smaller slide")
    parser.add_argument("--classifier", choices=CLASSIFIERS, default="superpixel")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        output_path = directory / "out.zarr"
        model_path = train_classifier(directory, args.classifier)
        options = ["--model", model_path, "-o", output_path, "--workers", args.workers]
        commands = {}
        for factor in (1, 10):
            slide_path = make_slide(directory / f"{factor}.svs", factor * args.megapixels / 1000)
            name = f"{open_slide(slide_path).size.area / 1e6:.0f} MPx"
            commands[name] = [*WSINORM_COMMAND, "classify", "apply", slide_path, *options]
        measurements = measure_interleaved(commands, [output_path], round_count=1)
    title = f"classify apply: {args.classifier}, {args.workers} workers, 45% tissue"
    print_measurements(title, measurements, baseline=next(iter(commands)))


if __name__ == "__main__":
    main()

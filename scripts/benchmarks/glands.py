"""Cross-validate classifiers by patient, through the command line: glands.py DATA/glands [CLASSIFIER]...

Each of four folds holds out a quarter of the patients. The AUC is computed over tissue pixels.
"""

import csv
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score
from timing import WSINORM_COMMAND, measure_command

FOLD_COUNT = 4
DEFAULT_CLASSIFIERS = ("superpixel", "encoder")
PIXEL_STRIDE = 11


def compute_auc(image_directory, mask_directory, prediction_directory):
    """Return the AUC of the predicted maps, over a sample of the tissue pixels of all images."""
    labels = []
    scores = []
    for image_path in image_directory.iterdir():
        is_tissue = np.asarray(Image.open(image_path).convert("RGB")).min(2) < 200
        mask = np.asarray(Image.open(mask_directory / f"{image_path.stem}.png").convert("L"))
        prediction = np.asarray(Image.open(prediction_directory / f"{image_path.stem}.png").convert("L"))
        labels.append(mask[is_tissue][::PIXEL_STRIDE] > 0)
        scores.append(prediction[is_tissue][::PIXEL_STRIDE])
    return roc_auc_score(np.concatenate(labels), np.concatenate(scores))


def evaluate_classifier(classifier, directory, mask_directory):
    """Train on `directory`/train, apply to `directory`/test, and return a one-line summary."""
    model_path = directory / f"{classifier}.model"
    prediction_directory = directory / classifier
    train_arguments = ["train", directory / "train", mask_directory, "-o", model_path, "--classifier", classifier]
    apply_arguments = ["apply", directory / "test", "--model", model_path, "-o", prediction_directory]
    training = measure_command([*WSINORM_COMMAND, "classify", *train_arguments, "--stains", "he"])
    inference = measure_command([*WSINORM_COMMAND, "classify", *apply_arguments, "--stains", "he"])
    auc = compute_auc(directory / "test", mask_directory, prediction_directory)
    costs = f"train {training.seconds:.0f} s in {training.peak_mib:.0f} MiB, apply {inference.seconds:.1f} s"
    return f"AUC {auc:.3f}; {costs}"


def main(data_directory, classifiers):
    with open(data_directory / "patients.csv") as file:
        patient_by_image = {row["image"]: row["patient"] for row in csv.DictReader(file)}
    # Sorting by image count balances the sizes of the folds.
    patients = [patient for patient, _ in Counter(patient_by_image.values()).most_common()]
    for fold in range(FOLD_COUNT):
        test_patients = patients[fold::FOLD_COUNT]
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            for image_path in (data_directory / "images").iterdir():
                split = "test" if patient_by_image[image_path.stem] in test_patients else "train"
                (directory / split).mkdir(exist_ok=True)
                (directory / split / image_path.name).symlink_to(image_path)
            for classifier in classifiers:
                summary = evaluate_classifier(classifier, directory, data_directory / "masks")
                print(f"fold {fold}, {classifier}: {summary}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:] or DEFAULT_CLASSIFIERS)

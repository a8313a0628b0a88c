"""Train everything that wsinorm has learned, and replace the package's files: scripts/train CACHE PROTOCOLS

CACHE receives about 1.5 GB of fields from the Pathology Atlas, whose repositories are cloned one at a time. PROTOCOLS
is the directory protocols/blockA of docs/data.md.
"""

import argparse
import json
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import torch
from atlas import download_slides, load_catalog
from counterstain_references import write_counterstain_references
from dataset import create_phantom_scenes, create_protocol_scenes, create_slide_scenes
from he_references import write_he_references
from migrations import train_migrations
from recognizer import train_recognizer
from stages import train_anchors, train_artifact_classifier, train_white_point
from tensors import TrainingSet

from wsinorm.methods.rfcc.weights import WEIGHTS_PATH, load_model_weights

STAGES = ("recognizer", "method", "references", "migrations")
PHANTOM_COUNT = 120
WHITE_STEP_COUNT = 5000
ARTIFACT_STEP_COUNT = 9000
ANCHOR_STEP_COUNT = 7000


def create_training_set(cache_directory, protocol_directory, slides):
    """Return the TrainingSet of the H&E `slides`, phantoms, and the serial sections in `protocol_directory`."""
    scene_lists = [create_protocol_scenes(sorted(protocol_directory.glob("*.png")))]
    with Pool() as pool:
        scene_lists += pool.map(partial(create_slide_scenes, cache_directory), slides, chunksize=1)
        scene_lists += pool.map(create_phantom_scenes, range(PHANTOM_COUNT))
    return TrainingSet([scene for scenes in scene_lists for scene in scenes])


def train_method(training_set):
    """Run the default method's stages with fixed seeds, and return ModelWeights of tensors."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    white_network = train_white_point(training_set, WHITE_STEP_COUNT, rng)
    artifact_mlp = train_artifact_classifier(training_set, white_network, ARTIFACT_STEP_COUNT, rng)
    return train_anchors(training_set, white_network, artifact_mlp, ANCHOR_STEP_COUNT, rng)


def save_weights(model, path):
    """Write ModelWeights of tensors as JSON, with one line per array."""
    networks = model._asdict()
    constants = {name: float(f"{value:.4g}") for name, value in vars(networks.pop("constants")).items()}
    sections = [f'"constants": {json.dumps(constants, indent=2)}']
    for key, tensors in networks.items():
        lines = [
            f'  "{name}": {json.dumps(tensor.detach().double().round(decimals=4).tolist())}'
            for name, tensor in tensors._asdict().items()
        ]
        sections.append(f'"{key}": {{\n' + ",\n".join(lines) + "\n}")
    path.write_text("{" + ",\n".join(sections) + "}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cache", type=Path)
    parser.add_argument("protocols", type=Path)
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="run only these stages")
    args = parser.parse_args()
    if not any(args.protocols.glob("*.png")):
        parser.error(f"{args.protocols} has no PNG files")
    download_slides(args.cache)
    he_slides = [slide for slide in load_catalog() if slide.stain == "he"]

    if "recognizer" in args.only:
        train_recognizer(args.cache)
    if "method" in args.only:
        save_weights(train_method(create_training_set(args.cache, args.protocols, he_slides)), WEIGHTS_PATH)
        load_model_weights.cache_clear()
    if "references" in args.only:
        write_he_references(args.cache, he_slides)
        write_counterstain_references(args.cache)
    if "migrations" in args.only:
        train_migrations(args.cache, he_slides)


if __name__ == "__main__":
    main()

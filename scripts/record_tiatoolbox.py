"""Record TIAToolbox's results on two phantoms, so that the tests need not install it. Requires TIAToolbox."""

from pathlib import Path

import numpy as np
import tiatoolbox
from tiatoolbox.tools.stainnorm import get_normalizer

from wsinorm.methods.phantom import draw_phantom

OUTPUT_PATH = Path(__file__).parents[1] / "tests/methods/tiatoolbox.npz"
SOURCE_STAINS = [[0.55, 0.76, 0.35], [0.15, 0.92, 0.33]]


def main():
    target = draw_phantom(160).image
    image = draw_phantom(160, SOURCE_STAINS, (238, 233, 228), (0.7, 1.2), seed=2, margin=0.3).image
    arrays = {"version": tiatoolbox.__version__, "target": target, "image": image}
    for method in ("macenko", "reinhard", "ruifrok"):
        normalizer = get_normalizer(method)
        normalizer.fit(target.copy())
        arrays[method] = normalizer.transform(image.copy())
        if method != "reinhard":
            arrays[f"{method}_stains"] = normalizer.stain_matrix_target
            arrays[f"{method}_densities"] = normalizer.maxC_target
    np.savez_compressed(OUTPUT_PATH, **arrays)


if __name__ == "__main__":
    main()

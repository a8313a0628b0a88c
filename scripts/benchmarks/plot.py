"""Draw the plot in docs/speed.md from the output of `slides.py peers --json`: plot.py TIMES.json OUT.png."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LABELS = {"rewrite": "rewriting alone", "vips": "libvips, converting alone", "numpy": "NumPy, one fixed matrix"}


def main(times_path, output_path):
    panels = list(json.loads(Path(times_path).read_text()).items())[:2]
    heights = [len(seconds) for _, seconds in panels]
    figure, axes = plt.subplots(2, figsize=(7.5, 3.6), sharex=True, height_ratios=heights, layout="constrained")
    for axis, (title, seconds) in zip(axes, panels, strict=True):
        names = sorted(seconds, key=seconds.get, reverse=True)
        labels = [LABELS.get(name, name) for name in names]
        colors = ["#6b3fa0" if name == "wsinorm" else "#c4c4c4" for name in names]
        bars = axis.barh(labels, [seconds[name] for name in names], color=colors)
        axis.bar_label(bars, fmt="%.1f s", padding=4)
        axis.set_title(f"2 GPx to {title.split()[-1]}", loc="left", fontsize=11)
        axis.spines[["top", "right"]].set_visible(False)
        axis.margins(x=0.12)
    axes[-1].set_xlabel("seconds for the whole command, on two cores")
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])

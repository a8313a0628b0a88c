"""Figures 3 to 6."""

import numpy as np
from matplotlib.figure import Figure

from wsinorm.evaluate.comparison import IDENTITY_METHOD
from wsinorm.evaluate.output import MEASURE_TITLES

STAIN_COLORS = {"hematoxylin": "#4b3a9b", "eosin": "#d9549b"}
STAIN_MARKERS = {"hematoxylin": "o", "eosin": "s"}


def plot_separation(scores):
    """Return Figure 3: each score's mean over the phantoms, with a bar from its minimum to its maximum."""
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    labels = {"kl": "Symmetric KL divergence (lower is better)", "snr": "SNR in dB (higher is better)"}
    panels = figure.subplots(1, 2, sharey=True)
    rows = np.arange(len(scores))
    for axes, (measure, label) in zip(panels, labels.items(), strict=True):
        for index, (stain, color) in enumerate(STAIN_COLORS.items()):
            values = np.array([method_scores[measure][:, index] for method_scores in scores.values()])
            mean = values.mean(axis=1)
            error_bars = [mean - values.min(axis=1), values.max(axis=1) - mean]
            y = rows + 0.3 * index - 0.15
            axes.errorbar(mean, y, xerr=error_bars, fmt=STAIN_MARKERS[stain], color=color, ms=4, lw=1, label=stain)
        axes.set(xlabel=label, xscale="log" if measure == "kl" else "linear")
        axes.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(rows, list(scores))
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_stain_maps(stain_maps):
    """Return Figure 4: each method's image of each stain."""
    return _plot_image_grid(stain_maps, list(STAIN_COLORS), 1.0)


def plot_constancy(comparison):
    """Return Figure 5: box plots of each method's color constancy."""
    figure = Figure(figsize=(10, 0.28 * len(comparison.scores) + 0.8), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    median_style = {"color": STAIN_COLORS["hematoxylin"], "lw": 2}
    for axes, measure in zip(panels, ("nmi", "bicc", "wscc"), strict=True):
        series = [scores.get_series(measure) for scores in comparison.scores.values()]
        finite_series = [values[np.isfinite(values)] for values in series]
        axes.boxplot(finite_series, orientation="horizontal", sym="+", medianprops=median_style)
        axes.set_xlabel(f"{MEASURE_TITLES[measure]} (higher is better)")
        axes.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(range(1, len(comparison.scores) + 1), list(comparison.scores))
    panels[0].invert_yaxis()
    return figure


def plot_contact_sheet(crops_by_image):
    """Return Figure 6: a row per image and a column per method, starting with the unchanged crop."""
    first_crops = next(iter(crops_by_image.values()))
    methods = dict.fromkeys([IDENTITY_METHOD, *first_crops])
    columns = {method: [crops[method] for crops in crops_by_image.values()] for method in methods}
    return _plot_image_grid(columns, list(crops_by_image), 1.7)


def _plot_image_grid(columns, row_names, cell_inches):
    """Return a figure with a column of images for each title in `columns`."""
    figure = Figure(figsize=(cell_inches * len(columns), cell_inches * len(row_names) + 0.3), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.01, h_pad=0.01)
    panels = figure.subplots(len(row_names), len(columns), squeeze=False)
    for panel_column, (title, images) in zip(panels.T, columns.items(), strict=True):
        panel_column[0].set_title(title, fontsize=9)
        for axes, image in zip(panel_column, images, strict=True):
            axes.imshow(image)
            axes.set(xticks=[], yticks=[])
    for axes, name in zip(panels[:, 0], row_names, strict=True):
        axes.set_ylabel(name, fontsize=8)
    return figure

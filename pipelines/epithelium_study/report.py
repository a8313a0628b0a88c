"""The tables and plots of the study, from the results that have been computed so far."""

from collections import defaultdict
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import scores
from experiments import FEATURE_COUNTS, PAPER_FEATURE_COUNT
from matplotlib.figure import Figure

from wsinorm.classify.features import FEATURE_GROUPS, get_group_name
from wsinorm.classify.superpixel import DEFAULT_FEATURE_COUNT

RESULT_DIRECTORY_NAME = "cells"
METHODS = ("none", "vahadane", "khan", "rfcc")
METHOD_COLORS = {"none": "#555555", "vahadane": "#0072b2", "khan": "#e69f00", "rfcc": "#cc3377"}
VARIANT_TITLES = {"as-is": "unchanged", "shifted": "in other labs' colors"}


class Row(NamedTuple):
    """A table row: a classifier, and the key of a histogram in its result file."""

    classifier: str
    histogram_key: str


PIXEL_ROWS = {
    "superpixel, per pixel": Row("superpixel", f"pixel {PAPER_FEATURE_COUNT}"),
    "patch": Row("patch", "pixel"),
    "cnn": Row("cnn", "pixel"),
}
MAIN_ROWS = {"superpixel, per superpixel": Row("superpixel", f"superpixel {PAPER_FEATURE_COUNT}")} | PIXEL_ROWS
ABLATION_ROWS = {
    "unrevised, per superpixel": Row("superpixel", "superpixel unrevised"),
    "unrevised, per pixel": Row("superpixel", "pixel unrevised"),
    f"{DEFAULT_FEATURE_COUNT} features, per pixel": Row("superpixel", f"pixel {DEFAULT_FEATURE_COUNT}"),
}


def get_result_path(output_directory, design_name, method, classifier):
    """Return the path of an experiment's result. Without normalization, all gland designs have the same one."""
    if method == "none" and not design_name.startswith("labs"):
        design_name = "middle"
    return output_directory / RESULT_DIRECTORY_NAME / f"{design_name} {method} {classifier}.npz"


def get_command_result_path(output_directory):
    """Return the path of the histograms from the command-line run."""
    return output_directory / RESULT_DIRECTORY_NAME / "commands.npy"


def load_histograms(output_directory, part, variant, method, row):
    """Return the histograms (groups, 2, bins), from both folds for "labs", or None if they are not computed yet."""
    design_names = ("labs0", "labs1") if part == "labs" else (part,)
    paths = [get_result_path(output_directory, name, method, row.classifier) for name in design_names]
    if not all(path.exists() for path in paths):
        return None
    return np.concatenate([np.load(path)[f"{variant} {row.histogram_key}"] for path in paths])


def load_auc(output_directory, part, variant, method, row):
    """Return the result of `scores.bootstrap_auc`, or NaNs if the histograms are not computed yet."""
    histograms = load_histograms(output_directory, part, variant, method, row)
    if histograms is None:
        return np.full(1 + scores.BOOTSTRAP_COUNT, np.nan)
    return scores.bootstrap_auc(histograms)


def format_table(title, rows, format_cell, methods=METHODS):
    """Return the lines of a Markdown table whose cells are `format_cell(method, row)`."""
    lines = [f"## {title}", "", f"| | {' | '.join(methods)} |", "|---" * (len(methods) + 1) + "|"]
    for name, row in rows.items():
        cells = [format_cell(method, row) for method in methods]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return [*lines, ""]


def format_auc_tables(output_directory, part):
    """Return the lines of all AUC tables for one part of the study."""
    get_auc = partial(load_auc, output_directory, part)

    def compute_loss(method, row):
        return get_auc("as-is", method, row) - get_auc("shifted", method, row)

    def format_auc(variant, method, row):
        return scores.format_estimate(get_auc(variant, method, row))

    def format_gain(variant, method, row):
        return scores.format_estimate(get_auc(variant, method, row) - get_auc(variant, "none", row), sign="+")

    def format_loss(method, row):
        return scores.format_estimate(compute_loss(method, row))

    def format_excess_loss(method, row):
        return scores.format_estimate(compute_loss(method, row) - compute_loss("rfcc", row), sign="+")

    rows = MAIN_ROWS | ABLATION_ROWS if part == "middle" else MAIN_ROWS
    variants = ["as-is"] if part == "labs" else list(VARIANT_TITLES)
    lines = []
    for variant in variants:
        lines += format_table(f"AUC, images {VARIANT_TITLES[variant]}", rows, partial(format_auc, variant))
        lines += format_table("Gain over none", PIXEL_ROWS, partial(format_gain, variant), METHODS[1:])
    if "shifted" in variants:
        lines += format_table("AUC lost to the shift", PIXEL_ROWS, format_loss)
        lines += format_table("Loss beyond that of rfcc", PIXEL_ROWS, format_excess_loss, METHODS[:-1])
    return lines


def format_feature_table(output_directory):
    """Return the paper's Table 1: ranks by absolute weight, starting with the most frequently selected features."""
    ranks = defaultdict(dict)
    for method in METHODS:
        path = get_result_path(output_directory, "middle", method, "superpixel")
        if not path.exists():
            continue
        result = np.load(path)
        order = np.argsort(-np.abs(result["weights"]))
        for rank, name in enumerate(result["features"][order], start=1):
            ranks[name][method] = rank
    names = sorted(ranks, key=lambda name: (-len(ranks[name]), sum(ranks[name].values())))
    rows = {f"{name} [{FEATURE_GROUPS[get_group_name(name)].family}]": ranks[name] for name in names}
    return format_table("Selected features", rows, lambda method, row: str(row.get(method, "")))


def plot_auc_by_feature_count(output_directory):
    """Write auc-by-features.png."""
    figure = Figure((9, 6.4), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True).ravel()
    for axes, (variant, unit) in zip(panels, product(VARIANT_TITLES, ("superpixel", "pixel")), strict=True):
        rows = [Row("superpixel", f"{unit} {count}") for count in FEATURE_COUNTS]
        for method in METHODS:
            aucs = [load_auc(output_directory, "middle", variant, method, row)[0] for row in rows]
            axes.plot(FEATURE_COUNTS, aucs, "o-", color=METHOD_COLORS[method], label=method, markersize=4)
        axes.set(title=f"Per {unit}, {VARIANT_TITLES[variant]}", xscale="log", xlabel="features", ylabel="test AUC")
        axes.set_xticks(FEATURE_COUNTS, map(str, FEATURE_COUNTS))
        axes.minorticks_off()
    _save_figure(figure, output_directory / "auc-by-features.png")


def plot_roc_curves(output_directory):
    """Write roc.png."""
    figure = Figure((10, 6.8), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True).ravel()
    for axes, (variant, row) in zip(panels, product(VARIANT_TITLES, PIXEL_ROWS.values()), strict=True):
        for method in METHODS:
            histograms = load_histograms(output_directory, "middle", variant, method, row)
            if histograms is not None:
                axes.plot(*scores.compute_roc_curve(histograms), color=METHOD_COLORS[method], label=method)
        axes.set(title=f"{row.classifier}, {VARIANT_TITLES[variant]}", xlabel="1 - specificity", ylabel="sensitivity")
    _save_figure(figure, output_directory / "roc.png")


def write_report(output_directory, designs):
    """Write report.md and its plots."""
    lines = ["Intervals are 95%, from resampling patients or hospitals.", ""]
    for part in ("middle", "redder", "bluer", "labs"):
        lines += ["# Nuclei across hospitals" if part == "labs" else f"# Glands, {part} reference", ""]
        for name, design in designs.items():
            if name.startswith(part):
                lines += [_describe_design(design), ""]
        lines += format_auc_tables(output_directory, part)

    command_result_path = get_command_result_path(output_directory)
    if command_result_path.exists():
        auc = scores.format_estimate(scores.bootstrap_auc(np.load(command_result_path)))
        lines += ["# Glands, with the commands' defaults", "", f"AUC per pixel: {auc}", ""]

    plot_auc_by_feature_count(output_directory)
    plot_roc_curves(output_directory)
    lines += format_feature_table(output_directory)
    lines += ["![AUC by features](auc-by-features.png)", "", "![ROC curves](roc.png)", ""]
    (output_directory / "report.md").write_text("\n".join(lines), encoding="utf-8")


def _describe_design(design):
    test_groups = ", ".join(sorted({case.group for case in design.test_cases}))
    return (
        f"{len(design.training_cases)} training images, {len(design.test_cases)} test ({test_groups}); "
        f"reference {design.reference.name}."
    )


def _save_figure(figure, path):
    for axes in figure.axes:
        axes.label_outer()
        axes.grid(alpha=0.3)
    figure.axes[0].legend(loc="lower right")
    figure.savefig(path, dpi=90)

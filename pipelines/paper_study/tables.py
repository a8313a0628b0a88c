"""Tables I to III, and the means of Figures 3 and 5, as Markdown."""

import numpy as np

from wsinorm._utils.html import format_number
from wsinorm.evaluate.images import CHANNEL_NAMES
from wsinorm.evaluate.measures import stain_deviation

ABLATIONS = ("rfcc-cosine", "rfcc-hard", "rfcc-fuzzy", "rfcc-paper")
ESTIMATORS = ("macenko", "li-htn", "mccann", "vahadane", "li-em", "khan", "rfcc-paper", "rfcc")
CONSTANCY_MEASURES = ("nmi", "bicc", "wscc")


def format_table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_stain_pairs(pairs, number_format):
    """Return a cell "H / E" for each row of `pairs` (n, 2)."""
    return [f"{hematoxylin:{number_format}} / {eosin:{number_format}}" for hematoxylin, eosin in pairs]


def compute_stain_deviations(comparison, method):
    """Return the standard deviations (sets, stains, channels) of the stain vectors, in hundredths.

    Images whose fit fell back to fixed stain vectors are excluded.
    """
    per_image = comparison.scores[method].per_image
    columns = [[per_image[f"stain {number} {channel}"] for channel in CHANNEL_NAMES] for number in (1, 2)]
    stains = np.array(columns).transpose(2, 0, 1)
    groups = np.array([sample.group for sample in comparison.samples])
    is_estimated = np.isfinite(stains[:, 0, 0])
    return 100 * np.array([stain_deviation(stains[is_estimated & (groups == group)]) for group in comparison.groups])


def format_deviation_table(title, comparison, methods):
    # The shape is (methods, sets, stains, channels).
    deviations = np.array([compute_stain_deviations(comparison, method) for method in methods])
    rows = []
    for group_index, group in enumerate(comparison.groups):
        for channel_index, channel in enumerate(CHANNEL_NAMES):
            rows.append([group, channel, *format_stain_pairs(deviations[:, group_index, :, channel_index], ".2f")])

    win_counts = (deviations == np.fmin.reduce(deviations)).sum(axis=(1, 3))
    image_counts = [np.isfinite(comparison.scores[method].per_image["stain 1 red"]).sum() for method in methods]
    rows.append(["mean", "", *format_stain_pairs(np.nanmean(deviations, axis=(1, 3)), ".2f")])
    rows.append(["times lowest", "", *format_stain_pairs(win_counts, "d")])
    rows.append(["images", "", *map(str, image_counts)])
    return format_table(f"{title}: sigma H / sigma E, x 0.01", ["Set", "Channel", *methods], rows)


def format_significance_table(comparison, method):
    tests = {(test.other, test.measure): test for test in comparison.tests(method)}
    rows = []
    for other in comparison.scores:
        if other == method:
            continue
        row = [other]
        for measure in CONSTANCY_MEASURES:
            test = tests[other, measure]
            row.append(f"{format_number(test.wilcoxon, 2)} / {format_number(test.paired_t, 2)}")
        rows.append(row)
    title = f"Table III: is {method} higher? Wilcoxon / paired t"
    return format_table(title, ["Against", "NMI", "BiCC", "WsCC"], rows)


def format_constancy_table(comparison):
    measures = (*CONSTANCY_MEASURES, "labelled spread", "labelled intensity", "ssim")
    rows = []
    for method, scores in comparison.scores.items():
        rows.append([method, *(format_number(scores.overall[measure]) for measure in measures)])
    header = ["Method", "NMI", "BiCC", "WsCC", "Nuclei's spread", "Their intensity", "SSIM"]
    return format_table("Figure 5: means", header, rows)


def format_separation_table(scores):
    number_formats = {"snr": ".1f", "kl": ".3f", "degrees": ".1f"}
    rows = []
    for method, method_scores in scores.items():
        row = [method]
        for measure, number_format in number_formats.items():
            row += format_stain_pairs([method_scores[measure].mean(axis=0)], number_format)
        rows.append(row)
    header = ["Method", "SNR, dB", "Symmetric KL", "Error of the vector, degrees"]
    return format_table("Figure 3: means, H / E", header, rows)


def format_tables(comparison, separation_scores):
    """Return the contents of tables.md."""
    return "\n".join(
        [
            format_deviation_table("Table I", comparison, ABLATIONS),
            format_deviation_table("Table II", comparison, ESTIMATORS),
            format_significance_table(comparison, "rfcc-paper"),
            format_significance_table(comparison, "rfcc"),
            format_separation_table(separation_scores),
            format_constancy_table(comparison),
        ]
    )

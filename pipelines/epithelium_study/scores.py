"""ROC curves and AUCs from score histograms (groups, 2 classes, bins), with bootstrap intervals over groups."""

import numpy as np

BIN_COUNT = 1000
MAX_LOGIT = 16
BOOTSTRAP_COUNT = 2000


def compute_histogram(logits, negative_weights, positive_weights):
    """Return the histogram (2, BIN_COUNT) of `logits`. The weights give each logit's count in each class."""
    bins = np.clip((np.ravel(logits) / MAX_LOGIT + 1) * BIN_COUNT / 2, 0, BIN_COUNT - 1).astype(int)
    negatives = np.bincount(bins, np.ravel(negative_weights), BIN_COUNT)
    positives = np.bincount(bins, np.ravel(positive_weights), BIN_COUNT)
    return np.stack([negatives, positives])


def compute_auc(histograms):
    """Return the AUCs (...) of `histograms` (..., 2, bins). A tie counts as half a concordant pair."""
    negatives = histograms[..., 0, :]
    positives = histograms[..., 1, :]
    concordant_pairs = (positives * (negatives.cumsum(axis=-1) - negatives / 2)).sum(axis=-1)
    return concordant_pairs / (positives.sum(axis=-1) * negatives.sum(axis=-1))


def bootstrap_auc(histograms):
    """Return the pooled AUC, followed by the AUC of each resample of the groups.

    The resamples depend only on the number of groups, so results for the same groups are paired.
    """
    group_count = len(histograms)
    resamples = np.random.default_rng(0).multinomial(
        group_count, np.full(group_count, 1 / group_count), BOOTSTRAP_COUNT
    )
    group_weights = np.vstack([np.ones(group_count), resamples])
    return compute_auc(np.tensordot(group_weights, histograms, 1))


def format_estimate(values, sign=""):
    """Format a result of `bootstrap_auc`, or a difference of two, with its 95% percentile interval."""
    if np.isnan(values[0]):
        return "not run"
    low, high = np.nanquantile(values[1:], (0.025, 0.975))
    return f"{values[0]:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def compute_roc_curve(histograms):
    """Return the false positive rates and the true positive rates, with shape (2, bins + 1)."""
    descending_counts = histograms.sum(axis=0)[:, ::-1]
    counts_above_threshold = np.pad(descending_counts.cumsum(axis=1), ((0, 0), (1, 0)))
    return counts_above_threshold / counts_above_threshold[:, -1:]

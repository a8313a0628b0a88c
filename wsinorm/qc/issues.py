"""QC issues: what is wrong with a slide, how severe it is, and the recommended action."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from wsinorm.errors import Message, Parameter, to_cli_text
from wsinorm.methods.profile import FLAG_DESCRIPTIONS, INFORMATIONAL_FLAGS

#: The flag "ink" becomes the issue "large marks" once the marks cover this fraction of the section.
MIN_LARGE_MARK_FRACTION = 0.1
DEFAULT_ADVICE = "Compare it before and after with `wsinorm view`."
ADVICE_BY_KIND = {
    "blank": "Exclude it, or scan it again if there is tissue on the glass.",
    "little-tissue": Message(
        t"Use the fit of a larger slide from the same batch, with {Parameter('source')} or wsinorm_source."
    ),
    "ink": "No action is needed.",
    "foreign-matter": "It keeps its own colors, so no action is needed.",
    "not-he": Message(
        t"Check which stain it is. If it is not H&E, specify its stains with {Parameter('stains')} or wsinorm_stains."
    ),
    "one-stain": "If it should show both stains, have it stained again. Otherwise exclude it from an H&E cohort.",
    "missing-stain": "That is expected of a negative slide. Otherwise check the stains that you specified.",
    "parallel-stains": f"{DEFAULT_ADVICE} Do not rely on its separated stains.",
    "gain-limited": "If many slides have this, choose a more typical reference. Otherwise have it stained again.",
    "clipped": f"{DEFAULT_ADVICE} If detail is lost, choose a reference with a more similar stain intensity.",
    "large-marks": "Exclude that area from your analysis. If it is pen or dirt, clean it off and scan it again.",
    "stands-out": f"{DEFAULT_ADVICE} If only its tissue is unusual, keep it. If it has another stain, specify that.",
}


class Severity(IntEnum):
    """Sorts from worst to best. The lowercase names are the documented statuses, and also CSS classes."""

    UNUSABLE = 0
    DOUBTFUL = 1
    SOUND = 2


class QCIssue(NamedTuple):
    """One finding about a slide."""

    label: str
    #: As pages and stored files show it, so parameters are spelled as command-line options.
    message: str
    severity: Severity
    #: Empty if `message` includes the remedy.
    advice: str = ""


def create_issue(kind: str, description: str) -> QCIssue:
    """Return the issue for a flag or another key of `ADVICE_BY_KIND`. `description` has no final period."""
    return QCIssue(
        label=kind.replace("-", " "),
        message=f"{to_cli_text(description)}.",
        severity=Severity.SOUND if kind in INFORMATIONAL_FLAGS else Severity.DOUBTFUL,
        advice=ADVICE_BY_KIND.get(kind, DEFAULT_ADVICE),
    )


def find_issues(diagnostics: Mapping[str, Any]) -> list[QCIssue]:
    """Return one issue for each flag in a fit's `diagnostics`."""
    flags = diagnostics.get("flags", ())
    issue_by_flag = {flag: create_issue(flag, FLAG_DESCRIPTIONS.get(flag, flag)) for flag in flags}
    marked_fraction = diagnostics.get("marked_share", 0)
    if "ink" in issue_by_flag and marked_fraction >= MIN_LARGE_MARK_FRACTION:
        description = f"pen, ink, folds or dirt cover about {marked_fraction:.0%} of it, and were excluded from the fit"
        issue_by_flag["ink"] = create_issue("large-marks", description)
    # Only the default method's fit of H&E has "foreign_share". It maps anchor colors, and does not use stain vectors.
    if "parallel-stains" in issue_by_flag and "foreign_share" in diagnostics:
        advice = "Its normalization is not affected, but do not rely on its separated stains."
        issue = issue_by_flag["parallel-stains"]
        issue_by_flag["parallel-stains"] = issue._replace(severity=Severity.SOUND, advice=advice)
    return list(issue_by_flag.values())

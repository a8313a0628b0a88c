"""A flag makes a slide doubtful only if its result may be wrong."""

import numpy as np
import pytest

import wsinorm
from wsinorm.methods.phantom import draw_phantom
from wsinorm.qc.issues import Severity, find_issues


@pytest.mark.parametrize(
    ("marked_share", "label", "severity"), [(0.03, "ink", Severity.SOUND), (0.2, "large marks", Severity.DOUBTFUL)]
)
def test_blood_and_mucin_do_not_count_as_large_marks(marked_share, label, severity):
    [issue] = find_issues({"flags": ["ink"], "marked_share": marked_share, "foreign_share": 0.4})
    assert (issue.label, issue.severity) == (label, severity)


@pytest.mark.parametrize(("method", "severity"), [("rfcc", Severity.SOUND), ("macenko", Severity.DOUBTFUL)])
def test_parallel_stains_are_doubtful_only_if_the_map_uses_stain_vectors(method, severity):
    image = draw_phantom(256).image
    source = wsinorm.fit(draw_phantom(256, [[0.58, 0.73, 0.36], [0.12, 0.93, 0.34]]).image, method=method)
    altered = source.updated(stains=source.fitted_with.expected_stains)
    expected = wsinorm.normalize(image, source=source, method=method)
    uses_vectors = not np.array_equal(wsinorm.normalize(image, source=altered, method=method), expected)
    assert uses_vectors == (severity == Severity.DOUBTFUL)
    [issue] = find_issues({**source.diagnostics, "flags": ["parallel-stains"]})
    assert issue.severity == severity

"""The remedy for a rejected stain when several inputs share one set of options.

StainMismatchError advises a value of `stains` for one image. Given to a whole cohort, that value would also apply to
the H&E slides, so the advice is replaced.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from string.templatelib import Template

from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import Message, Parameter, StainMismatchError
from wsinorm.methods.settings import AUTO_STAINS

_AUTO_OPTION = Parameter("stains", AUTO_STAINS)


def replace_remedy(error: StainMismatchError, remedy: Template | str) -> Message:
    """Return the message of `error`, with `remedy` instead of the sentences from its first parameter on."""
    if not error.message.parameters:
        return error.message
    leading_text = str(error.message.parts[0])
    finding, _, _ = leading_text.rpartition(". ")
    return Message(f"{finding or error.reason}. ", remedy)


def format_cohort_message(error: StainMismatchError, transform: Transform) -> Message:
    """Return the message for one slide of a cohort, whose remedy leaves the other slides as they are."""
    if transform.name == "classify":  # It follows no manifest column.
        return replace_remedy(error, t"Exclude it. If it is H&E, run it separately with {Parameter('stains', 'he')}.")
    if error.stains is None:
        return replace_remedy(error, "If it is H&E, set its wsinorm_stains to he in a manifest.")
    if not transform.rejects_other_stains:
        return replace_remedy(error, f"Set its wsinorm_stains to {error.stains} in a manifest.")
    row_remedy = f"its wsinorm_stains to {error.stains} in a manifest, or to he if it is H&E."
    if not supports_auto_stains(transform):
        return replace_remedy(error, f"Set {row_remedy}")
    return replace_remedy(
        error, t"Pass {_AUTO_OPTION} to normalize each slide as it is recognized. Or set {row_remedy}"
    )


@contextmanager
def advise_auto_stains(transform: Transform) -> Iterator[None]:
    """Make a StainMismatchError inside advise stains="auto", if that applies to `transform`."""
    try:
        yield
    except StainMismatchError as error:
        if error.stains and supports_auto_stains(transform):
            remedy = (
                t"Pass {_AUTO_OPTION} to normalize each input as it is recognized, "
                t"or {Parameter('stains', 'he')} if all of them are H&E."
            )
            error.args = (replace_remedy(error, remedy),)
        raise


def supports_auto_stains(transform: Transform) -> bool:
    """Return whether stains="auto" would accept the slides that `transform` rejects, and keep the others' result."""
    # The stain set "other" has no compatibility mode.
    is_compatible = transform.fit_settings is not None and transform.fit_settings.compatible
    return transform.name == "normalize" and transform.rejects_other_stains and not is_compatible

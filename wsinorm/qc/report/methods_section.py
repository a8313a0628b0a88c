"""The paragraph for a paper's methods section."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import OTHER_STAINS, FitSettings
from wsinorm.version import __version__

METHOD_CITATIONS = {
    "rfcc": "its default method, which builds on rough-fuzzy circular clustering of hues (Maji and Mahapatra 2020)",
    "macenko": "the method of Macenko et al. (2009)",
    "reinhard": "the method of Reinhard et al. (2001)",
    "vahadane": "the method of Vahadane et al. (2016)",
}


class MethodDescription(NamedTuple):
    """How an output was normalized. Outputs with equal descriptions share one paragraph."""

    #: A noun phrase, such as "the method of Macenko et al. (2009)".
    method: str
    #: Zero or more complete sentences.
    details: str
    version: str = __version__
    #: What was done to the slides, as a past participle.
    action: str = "stain-normalized"

    def format_paragraph(self, slide_count: int) -> str:
        """Return the paragraph for `slide_count` slides."""
        subject = "The slide was" if slide_count == 1 else f"The {slide_count:,} slides were"
        return f"{subject} {self.action} with wsinorm {self.version}, using {self.method}. {self.details}".strip()


def describe_output_method(metadata: OutputMetadata) -> MethodDescription | None:
    """Describe how an existing output was normalized. Return None if it is not a normalization."""
    settings = metadata.job["settings"]
    reference_digest = metadata.job["reference"]
    if "model" in settings:
        return MethodDescription(f"a learned model (digest {settings['model']})", "", metadata.written_by)
    if not reference_digest or "method" not in settings:
        return None
    fit_settings = FitSettings(settings["method"], settings["stains"], settings["survey"], settings["compatible"])
    description = describe_normalization(
        fit_settings, reference_digest, settings, bool(metadata.job["source"]), metadata.is_recognized
    )
    return description._replace(version=metadata.written_by)


def describe_normalization(
    fit_settings: FitSettings,
    reference_digest: str,
    job_settings: Mapping[str, Any],
    is_shared_fit: bool = False,
    is_recognized: bool = False,
) -> MethodDescription:
    """Describe a normalization by this version. `job_settings` are as in an output's metadata, and may be partial."""
    method = METHOD_CITATIONS.get(fit_settings.method, f"the method {fit_settings.method}")
    if fit_settings.compatible:
        library = "torchstain" if fit_settings.compatible == "torchstain" else "TIAToolbox"
        method += f", fitted as {library} fits it"
    action = "stain-normalized"
    if fit_settings.method == IDENTITY_METHOD:
        action = "converted"
        method = "no stain normalization"
    elif fit_settings.stains == OTHER_STAINS:
        action = "background-balanced"
        method = "one gain for each color channel, which preserves optical densities"
    elif fit_settings.preserves_signal:
        signal = fit_settings.stain_names[-1].upper()
        method = f"a mapping that matches the counterstain, and changes {signal} only as a control slide requires"

    sentences = []
    if job_settings.get("icc"):
        sentences.append("Colors were first converted to sRGB through the scanner's ICC profile.")
    if is_recognized:
        sentences.append("The stain was recognized automatically.")
    if fit_settings.method != IDENTITY_METHOD:
        sentences.append(_describe_fit(fit_settings, reference_digest, is_shared_fit))
    if job_settings.get("mpp"):
        sentences.append(f"The slides were resampled to {job_settings['mpp']:g} µm per pixel.")
    if job_settings.get("clear_glass"):
        sentences.append("Empty glass was set to white.")
    if "format" in job_settings:
        sentences.append(_describe_compression(job_settings.get("quality")))
    return MethodDescription(method, " ".join(sentences), action=action)


def _describe_fit(fit_settings: FitSettings, reference_digest: str, is_shared_fit: bool) -> str:
    subject = "One shared profile was fitted" if is_shared_fit else "A color profile was fitted to each slide"
    if fit_settings.stains == OTHER_STAINS:
        return f"The background's color was mapped to that of one reference profile (XXH3 digest {reference_digest})."
    stains = "the given stains"
    if fit_settings.stain_set:
        stains = " and ".join(fit_settings.stain_names).replace("dab", "DAB").replace("pas", "PAS")
    pixels = "all of the tissue" if fit_settings.survey == "all" else "a sample of the tissue at full resolution"
    return f"{subject} for {stains}, on {pixels}, and mapped to one reference profile (XXH3 digest {reference_digest})."


def _describe_compression(quality: int | str | None) -> str:
    if quality == "auto":
        return "They were stored as JPEG, with settings that were chosen for each slide."
    if quality:
        return f"They were stored as JPEG of quality {quality}."
    return "They were stored without loss."

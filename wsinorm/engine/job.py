"""Jobs: the units of work that planning creates and `scheduling.run_jobs` runs."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import cached_property
from typing import Any

from wsinorm.engine.cohort_directory import CohortDirectory
from wsinorm.engine.options import Options
from wsinorm.engine.transforms.transform import Transform
from wsinorm.errors import InputError
from wsinorm.io.discovery import SlideInput
from wsinorm.io.identity import InputSnapshot
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.writers import formats
from wsinorm.io.writers.layout import RGB
from wsinorm.io.writers.overwrite_policy import InputPaths

#: The (option, value) pairs from the `wsinorm_*` columns of one manifest row.
type RowOverrides = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False)
class _BaseJob:
    """One scene of one input, with its transform and its output path."""

    transform: Transform
    options: Options
    input: str
    output: str
    _: KW_ONLY
    scene: int | None = None
    row_overrides: RowOverrides = ()
    #: The input as it was listed, which distinguishes manifest rows with the same path.
    item: SlideInput | None = None

    @property
    def printable_input(self) -> str:
        """The input path without URL secrets, as it may be printed and stored."""
        return str(self.input)

    @cached_property
    def snapshot(self) -> InputSnapshot:
        """The input's file attributes at the time of the first access."""
        return InputSnapshot.from_path(self.input)

    @cached_property
    def slide(self) -> SlideRef:
        """A picklable reference to the input. The first access raises if the input does not exist."""
        return SlideRef(self.input, self.snapshot.cache_key, self.options.source_mpp, self.options.icc, self.scene)

    def has_override(self, option: str) -> bool:
        """Return whether the job's manifest row sets `option`."""
        return any(name == option for name, _ in self.row_overrides)


@dataclass(frozen=True, eq=False)
class FitJob(_BaseJob):
    """A job that only fits a slide. Its `output` is the path of the profile."""

    #: The slide's name, which is unique within the run.
    name: str


@dataclass(frozen=True, eq=False)
class SlideJob(_BaseJob):
    """A job that writes a transformed slide or image."""

    format: str
    #: The output's path relative to the output directory.
    name: str
    #: Whether the user specified this output path, and not only its directory.
    is_output_explicit: bool = False
    #: None for an explicit output outside any cohort directory.
    directory: CohortDirectory | None = None

    @property
    def is_pyramid(self) -> bool:
        """Whether the output is a tiled pyramid, as opposed to a plain image."""
        return self.format in formats.PYRAMID_FORMATS

    @property
    def has_auto_quality(self) -> bool:
        """Whether the JPEG settings are selected for each slide."""
        if self.options.quality or self.options.lossless:
            return False
        return self.format in formats.TIFF_FORMATS and self.transform.pixel_format == RGB

    @property
    def has_own_reference(self) -> bool:
        """Whether the output is exempt from its directory's reference."""
        return self.is_output_explicit or (self.has_override("reference") and not self.transform.is_identity)

    @cached_property
    def signature(self) -> dict[str, Any]:
        """Everything but the input that determines the output's pixels, as the output metadata stores it."""
        reference = self.transform.reference
        source = None if self.transform.is_identity else self.transform.source
        signature: dict[str, Any] = {
            "task": self.transform.name,
            "settings": self._collect_settings(),
            "reference": reference.digest if reference else None,
            "source": source.digest if source else None,
        }
        if self.transform.recognizes_stains:
            signature["recognized"] = True
        # The round trip turns tuples into lists, so that the signature compares equal to a stored one.
        return json.loads(json.dumps(signature))

    def with_stain_set(self, stain_set: str | None) -> SlideJob:
        """Return the job for a slide that is recognized as `stain_set`, which has the signature of its output."""
        if stain_set is None or not self.transform.recognizes_stains or not self.transform.needs_fit:
            return self
        return replace(self, transform=self.transform.with_stain_set(stain_set))

    def check_input_unchanged(self) -> None:
        """Raise InputError if the input differs from `self.snapshot`."""
        current = InputSnapshot.from_path(self.input)
        if current.revision != self.snapshot.revision or not current.matches(self.snapshot.compute_identity(full=True)):
            raise InputError("it changed while it was being read. Run the job again once it has been copied in full.")

    def _collect_settings(self) -> dict[str, Any]:
        options = self.options
        settings: dict[str, Any] = {
            "mpp": options.mpp,
            "source_mpp": options.source_mpp,
            "icc": options.icc,
            "chunk_size": options.chunk_size,
            "clear_glass": options.clear_glass,
        }
        settings |= self.transform.get_settings()
        settings |= asdict(options.get_encoding(self.format))
        del settings["step"]  # It is derived from the pixels.
        del settings["lossless_codec"]  # It does not change the pixels.
        if self.has_auto_quality:
            settings["quality"] = "auto"
        if options.pooled and not self.transform.is_identity:
            settings["fit"] = "pooled"
        if self.scene:
            settings["scene"] = self.scene
        if self.transform.fit_settings:
            settings |= self.transform.fit_settings.to_dict()
        return settings


type Job = FitJob | SlideJob


def collect_input_paths(jobs: Sequence[Job]) -> InputPaths:
    """Return every path that a run of `jobs` reads, and therefore must not overwrite."""
    options = jobs[0].options
    override_paths = {value for job in jobs for option, value in job.row_overrides if option != "stains"}
    return InputPaths([job.input for job in jobs], options.manifest, options.protected_paths, list(override_paths))

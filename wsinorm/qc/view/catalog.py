"""The viewer's slides by name, with their outputs and their cached fits."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from wsinorm._utils.cache import SharedLRUCache
from wsinorm.color.pixels import Pixels
from wsinorm.engine.auto_stains import AutoFitSettings, FitRequest, create_fit_request
from wsinorm.engine.earlier_outputs import SourceIndex, try_load_output_metadata
from wsinorm.engine.fit import compute_thumbnail_and_masks, fit_slide
from wsinorm.engine.output_state import OutputStatus, get_output_state
from wsinorm.engine.profile_resolver import load_stored_profile
from wsinorm.engine.stain_remedies import advise_auto_stains
from wsinorm.engine.transforms.normalizer import Normalizer
from wsinorm.engine.transforms.normalizer_factory import resolve_normalizer, resolve_row_normalizer
from wsinorm.errors import InputNotFoundError, OutdatedOutputError, WsinormError, prefix_errors
from wsinorm.io import storage
from wsinorm.io.discovery import SlideInput, find_inputs
from wsinorm.io.identity import InputSnapshot
from wsinorm.io.manifest import read_manifest
from wsinorm.io.readers.registry import list_scene_sizes
from wsinorm.io.slide_ref import SlideRef
from wsinorm.io.writers.metadata import OutputMetadata
from wsinorm.methods import BUILTIN_REFERENCE_NAMES, DEFAULT_METHOD
from wsinorm.methods.profile import Profile
from wsinorm.methods.registry import IDENTITY_METHOD
from wsinorm.methods.settings import FitOptions, FitSettings
from wsinorm.qc.view import legacy_inputs
from wsinorm.sampling.tissue_mask import TissueMasks

# A reference key is a built-in name, or has one of these forms. No slide's name starts with a slash.
#: The key of the reference file that the command was given.
USER_REFERENCE_KEY = "/given"
#: Followed by the name of one of the viewer's slides.
SLIDE_REFERENCE_PREFIX = "/slide/"

CACHE_CAPACITY = 64


@dataclass
class CatalogEntry:
    """One slide, or one scene of a file."""

    path: str
    scene: int | None = None
    #: The options in its manifest row.
    row_overrides: dict[str, str] = field(default_factory=dict)
    #: The paths of its finished outputs, by name.
    outputs: dict[str, str] = field(default_factory=dict)


class SlideCatalog:
    """Opens and fits slides by name, on demand. It is thread-safe, and opens only the paths that it was given.

    An unknown slide or output name raises LookupError.
    """

    def __init__(
        self, inputs: Sequence[str], manifest: str | None, reference: str | None, icc: bool, fit_options: FitOptions
    ) -> None:
        self._icc = icc
        self.user_reference = reference
        #: The key of the initially selected reference.
        self.reference = _get_reference_key(reference)
        reference_profile = load_stored_profile(reference)
        #: The initially selected method.
        self.method = fit_options.method or (reference_profile.method if reference_profile else DEFAULT_METHOD)
        stains = fit_options.stains or (reference_profile.settings.stains if reference_profile else None)
        self._fit_options = replace(fit_options, stains=stains)
        create_fit_request(replace(self._fit_options, method=self.method))  # Validates before the server starts.
        self.entries = _create_entries(inputs, manifest)

        self._cache = SharedLRUCache(CACHE_CAPACITY, lambda _: 1)
        # Slow operations have separate locks, so that they do not block the fast ones.
        self._open_lock = threading.RLock()
        self._thumbnail_lock = threading.RLock()
        self._fit_lock = threading.RLock()

    def get_entry(self, name: str) -> CatalogEntry:
        """Return the entry of the slide `name`."""
        if name not in self.entries:
            raise LookupError(f"the viewer has no slide named {name}.")
        return self.entries[name]

    def get_source(self, name: str) -> SlideRef:
        """Return the unnormalized slide `name`."""
        entry = self.get_entry(name)

        def create_slide_ref() -> SlideRef:
            return SlideRef.from_path(entry.path, None, self._icc, entry.scene)

        return self._get_or_compute(("source", name), self._open_lock, create_slide_ref)

    def get_output(self, name: str, output_name: str) -> SlideRef:
        """Return an output of the slide `name`. Raise `OutdatedOutputError` if the slide has changed since."""
        entry = self.get_entry(name)
        output_path = entry.outputs[output_name]

        def create_slide_ref() -> SlideRef:
            state = get_output_state(output_path, lambda _: InputSnapshot.from_path(entry.path))
            if state.status == OutputStatus.OUTDATED and state.metadata and state.metadata.is_current:
                raise OutdatedOutputError(t"{output_path}: {state.remedy}")
            return SlideRef.from_path(output_path)

        return self._get_or_compute(("output", output_path), self._fit_lock, create_slide_ref)

    def get_thumbnail_and_masks(self, slide: SlideRef) -> tuple[Pixels, TissueMasks]:
        """Return the thumbnail and the tissue masks of a source or an output."""
        return self._get_or_compute(
            ("thumbnail", slide), self._thumbnail_lock, lambda: compute_thumbnail_and_masks(slide.open())
        )

    def get_fit_settings(self, name: str, method: str) -> FitSettings:
        """Return the settings with which `method` fits the slide `name`. With stains="auto", this fits the slide."""
        request = self._get_fit_request(name, method)
        return self._get_profile(name, request).fitted_with if isinstance(request, AutoFitSettings) else request

    def get_normalizer(self, name: str, reference_key: str, method: str) -> Normalizer:
        """Return the normalizer of the slide `name`, fitting the slide and the reference if necessary."""
        return self._get_or_compute(
            ("normalizer", name, reference_key, method),
            self._fit_lock,
            lambda: self._create_normalizer(name, reference_key, method),
        )

    def _get_fit_options(self, name: str, method: str) -> FitOptions:
        stains = self.get_entry(name).row_overrides.get("stains") or self._fit_options.stains
        return replace(self._fit_options, method=method, stains=stains)

    def _get_fit_request(self, name: str, method: str) -> FitRequest:
        return create_fit_request(self._get_fit_options(name, method))

    def _create_normalizer(self, name: str, reference_key: str, method: str) -> Normalizer:
        row_overrides = self.get_entry(name).row_overrides
        if method == IDENTITY_METHOD:
            return Normalizer.create_identity()
        if row_overrides and reference_key == self.reference:
            # This is the normalizer that `wsinorm normalize` would apply to the manifest row.
            fit_options = replace(self._fit_options, method=method)
            run_normalizer = resolve_normalizer(self.user_reference, None, self._icc, None, fit_options)
            normalizer = resolve_row_normalizer(run_normalizer, row_overrides, self._icc, None, fit_options)
            request = normalizer.fit_request
        else:
            request = self._get_fit_request(name, method)
            reference = self._resolve_reference(reference_key, request)
            source = row_overrides.get("source")
            control = row_overrides.get("control")
            fit_options = self._get_fit_options(name, method)
            normalizer = resolve_normalizer(reference, source, self._icc, control, fit_options)
        with advise_auto_stains(normalizer):
            return normalizer.with_source(normalizer.source or self._get_profile(name, request))

    def _resolve_reference(self, reference_key: str, fit_settings: FitRequest) -> Profile | str | None:
        if reference_key == USER_REFERENCE_KEY:
            return self.user_reference
        if reference_key in BUILTIN_REFERENCE_NAMES:
            return reference_key
        return self._get_profile(reference_key.removeprefix(SLIDE_REFERENCE_PREFIX), fit_settings)

    def _get_profile(self, name: str, fit_settings: FitRequest) -> Profile:
        def fit_source() -> Profile:
            with prefix_errors(name):
                slide = self.get_source(name)
                _, masks = self.get_thumbnail_and_masks(slide)
                return fit_slide(slide, fit_settings, masks=masks)

        return self._get_or_compute(("profile", name, fit_settings), self._fit_lock, fit_source)

    def _get_or_compute[Value](self, key: Hashable, lock: threading.RLock, compute: Callable[[], Value]) -> Value:
        """Compute a missing value only once, although all visible tiles request it concurrently."""
        value = self._cache.get(key)
        if value is not None:
            return value
        with lock:
            value = self._cache.get(key)
            if value is None:
                value = self._cache.add(key, compute())
            return value


def _get_reference_key(reference: str | None) -> str:
    if not reference:
        return BUILTIN_REFERENCE_NAMES[0]
    if reference in BUILTIN_REFERENCE_NAMES:
        return reference
    if not storage.exists(storage.normalize_path(reference)):
        builtin_names = ", ".join(BUILTIN_REFERENCE_NAMES)
        raise InputNotFoundError(f"{reference}: this is neither a file nor a built-in reference ({builtin_names}).")
    return USER_REFERENCE_KEY


def _create_entries(inputs: Sequence[str], manifest: str | None) -> dict[str, CatalogEntry]:
    """Return the entries by display name. An output among the inputs is attached to its source, if that is one too."""
    slide_inputs = list(find_inputs(inputs))
    if manifest:
        slide_inputs += read_manifest(manifest)
    for slide_input in slide_inputs:
        if not storage.is_url(slide_input.path) and not storage.exists(slide_input.path):
            raise InputNotFoundError(f"{slide_input.path}: there is no such file. Check the path.")

    sources = []
    metadata_by_output = {}
    for slide_input in dict.fromkeys(slide_inputs):
        metadata = try_load_output_metadata(slide_input.path)
        if metadata:
            metadata_by_output[slide_input.path] = metadata
        else:
            sources.append(slide_input)
    entries = _create_source_entries(sources)
    _attach_outputs(entries, metadata_by_output, SourceIndex(source.path for source in sources))
    return entries


def _create_source_entries(sources: list[SlideInput]) -> dict[str, CatalogEntry]:
    """Name each scene after its file, or after its whole path if two files have the same name."""
    file_name_counts = Counter(storage.get_file_name(path) for path in {source.path for source in sources})
    entries: dict[str, CatalogEntry] = {}
    for source in sources:
        file_name = storage.get_file_name(source.path)
        base_name = source.path.lstrip("/") if file_name_counts[file_name] > 1 else file_name
        for scene in _list_scenes(source):
            name = f"{base_name}, scene {scene}" if scene else base_name
            entry = CatalogEntry(source.path, scene, dict(source.row_overrides))
            if name in entries and entries[name] != entry:  # A manifest lists the slide twice, with other options.
                name += f" ({source.name})"
            entries.setdefault(name, entry)
    return entries


def _list_scenes(source: SlideInput) -> Sequence[int | None]:
    """Return the scene numbers to show, or [None] for a file with one scene."""
    if source.scene:
        return [source.scene]
    scene_count = len(list_scene_sizes(source.path))
    return range(1, scene_count + 1) if scene_count > 1 else [None]


def _attach_outputs(
    entries: dict[str, CatalogEntry], metadata_by_output: dict[str, OutputMetadata], source_index: SourceIndex
) -> None:
    """Add each output to the entries of its source. An output without a source becomes an entry itself."""
    entries_by_scene: dict[tuple[str, int], list[CatalogEntry]] = defaultdict(list)
    for entry in entries.values():
        entries_by_scene[entry.path, entry.scene or 1].append(entry)

    for output_path, metadata in metadata_by_output.items():
        short_name = "/".join(output_path.split("/")[-2:])
        scene = metadata.job["settings"].get("scene") or 1
        source_paths = _find_source_paths(metadata, source_index)
        source_entries = [entry for path in source_paths for entry in entries_by_scene[path, scene]]
        for entry in source_entries:
            output_name = output_path if short_name in entry.outputs else short_name
            entry.outputs[output_name] = output_path
        if not source_entries:
            name = output_path if short_name in entries else short_name
            entries[name] = CatalogEntry(output_path)


def _find_source_paths(metadata: OutputMetadata, source_index: SourceIndex) -> list[str]:
    """Match by a sample of the content, so that the viewer starts quickly. `get_output` checks all of it."""
    if metadata.input_identity:
        return source_index.find_by_content(metadata)
    source_paths = []
    for path in source_index.find_by_name(metadata):
        with suppress(WsinormError):
            if legacy_inputs.matches_fingerprint(InputSnapshot.from_path(path), metadata):
                source_paths.append(path)
    return source_paths

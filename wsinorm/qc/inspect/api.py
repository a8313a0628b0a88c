"""The public function for inspecting a cohort."""

from collections.abc import Sequence

from wsinorm._utils.console import show_log
from wsinorm.engine.arguments import Fittable, add_shared_parameters
from wsinorm.engine.options import Options, list_paths
from wsinorm.io.storage import PathOrUrl, to_path_list
from wsinorm.methods.settings import Compatible, FitOptions, Stains
from wsinorm.qc.inspect.inspection import Inspection, run_inspection
from wsinorm.qc.inspect.page import write_inspection


@add_shared_parameters
def inspect_cohort(
    inputs: PathOrUrl | Sequence[PathOrUrl],
    output_directory: PathOrUrl,
    *,
    reference: Fittable | None = None,
    method: str | None = None,
    stains: Stains | None = None,
    survey: str | None = None,
    compatible: Compatible | None = None,
    icc: bool = False,
    overwrite: bool = False,
    manifest: PathOrUrl | None = None,
    label_column: str = "label",
    site_column: str = "site",
    patient_column: str = "patient",
    keep_folders: bool = False,
    workers: int | None = None,
    processes: bool = False,
    scheduler: str | None = None,
    dashboard: str | int | None = None,
    wait: float = 20.0,
    tls: tuple[str | None, str | None, str | None] = (None, None, None),
    progress: bool = False,
) -> Inspection:
    """Fit and compare the slides of a cohort, suggest a reference, and write a page about them.

    No slide is normalized. Calling it again fits only the slides that have changed.

    Parameters
    ----------
    output_directory : path
        The directory for `index.html`, `slides.csv`, `reference.json` and `profiles/`. Pass it to `normalize_cohort`
        as `profiles`, to reuse the fits.
    reference : Profile, path, array or str, optional
        The reference to keep, and to measure each slide's distance from. By default it is that of an earlier
        inspection in `output_directory`, or else the most typical slide.
    overwrite : bool
        Replace the reference of an earlier inspection with a new suggestion.
    manifest : path, optional
        A CSV file of further inputs, with a column `path`, and optionally `name`, `label`, `site` and `patient`.
    label_column : str
        The manifest's column of class labels, which is tested for an association with color.
    site_column : str
        The manifest's column of sites, which is tested in the same way.
    patient_column : str
        The manifest's column of patients. In those tests, a patient's slides do not predict each other.
    keep_folders : bool
        Include the inputs' subdirectories in the slides' names.
    processes : bool
        Allow worker processes for a large cohort, as the command does. They import the main module, so a script must
        make this call under ``if __name__ == "__main__":``.

    Returns
    -------
    Inspection
        Its `results` are in the order of the inputs. A slide that cannot be fitted has the status "refused".

    Examples
    --------
    >>> inspection = wsinorm.inspect_cohort(["slide.svs", "ref.svs"], "qc")
    >>> [(result.name, result.status) for result in inspection.results]
    [('slide', 'sound'), ('ref', 'sound')]
    >>> outcomes = wsinorm.normalize_cohort("slide.svs", "out", inspection.reference, profiles="qc")
    """
    options = Options(
        icc=icc,
        overwrite=overwrite,
        manifest=manifest,
        keep_folders=keep_folders,
        workers=workers,
        processes=processes,
        scheduler=scheduler,
        dashboard=dashboard,
        wait=wait,
        tls=tls,
        progress=progress,
        protected_paths=list_paths(reference),
    )
    fit_options = FitOptions(method=method, stains=stains, survey=survey, compatible=compatible)
    # A manifest's column names are case-insensitive.
    columns = {"label": label_column.lower(), "site": site_column.lower(), "patient": patient_column.lower()}
    with show_log(progress):
        inspection = run_inspection(to_path_list(inputs), output_directory, options, columns, reference, fit_options)
        write_inspection(inspection)
    return inspection

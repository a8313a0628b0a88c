"""The types and the descriptions of the arguments that several public functions share."""

import re
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from wsinorm.io.storage import PathOrUrl as PathOrUrl
from wsinorm.methods.profile import Profile
from wsinorm.methods.settings import Compatible as Compatible
from wsinorm.methods.settings import Stains as Stains

if TYPE_CHECKING:
    from dask.array import Array
    from PIL.Image import Image
else:  # Either would take longer to import than a patch takes to normalize.
    Array = Image = np.ndarray

type ImageLike = np.ndarray | Array | Image
#: A profile, or anything that can be fitted.
type Fittable = Profile | PathOrUrl | ImageLike | Sequence[Profile | PathOrUrl | ImageLike]


class CohortOptions(TypedDict, total=False):
    """The keyword-only parameters of `normalize_cohort` other than `dry_run`, for its overloads."""

    stains: Stains | None
    survey: str | None
    compatible: Compatible | None
    control: Fittable | None
    model: PathOrUrl | None
    icc: bool
    scene: int | None
    mpp: float | None
    source_mpp: float | None
    format: str | None
    ngff: str
    lossless: bool
    quality: int | None
    chunk_size: int | None
    clear_glass: bool
    overwrite: bool
    manifest: PathOrUrl | None
    profiles: PathOrUrl | None
    keep_folders: bool
    pooled: bool
    part: tuple[int, int]
    workers: int | None
    scheduler: str | None
    dashboard: str | int | None
    wait: float
    tls: tuple[str | None, str | None, str | None]
    progress: bool


_DESCRIPTIONS = """
slide : path
    A slide or an image. An SVS, a tiled TIFF or an OME-Zarr may be at a URL.
inputs : path or list of paths
    Slides, images, or directories of them.
reference : Profile, path, array or str, optional
    The colors to give: a profile, an image or slide to fit, or the built-in "default", "light" or "dark".
source : Profile, path or array, optional
    A fit to use instead of the input's own, such as that of the slide from which a patch was cut.
method : str, optional
    "rfcc", another of the methods, or "none" for the source's pixels. By default it is that of a given profile, or
    else "rfcc".
stains : str, int or array of shape (k, 3), optional
    "he", "hdab", "hed" or "pas"; "other", which only balances the background; a number of stains to find; or each
    stain's optical density in red, green and blue. When fitting or normalizing, "auto" treats each input as "he",
    "hdab" or "other", as it is recognized. By default H&E is expected, and a slide with another stain is rejected.
survey : {"sample", "all"}, optional
    Whether a large slide is fitted on a sample of its tiles, which is the default, or on all of them.
compatible : bool or "torchstain", optional
    Fit as TIAToolbox does, or as torchstain does: on all pixels, and with no balancing of the background.
control : Profile, path or array, optional
    The control slide of a batch of immunostains. Without one, DAB keeps its strength.
model : path, optional
    A learned normalizer, instead of a reference.
icc : bool
    Convert a file's colors to sRGB first, through its ICC profile.
scene : int, optional
    Which scan to read, counted from 1, of a file that holds several.
mpp : float, optional
    The output's pixel size, in micrometers. By default it is the input's.
source_mpp : float, optional
    The input's pixel size, in micrometers, where its file does not state it.
format : {"zarr", "svs", "tiff", "ome.tiff", "png", "jpg", "webp"}, optional
    That of the outputs in a directory. By default slides become Zarr, and plain images keep their own.
ngff : {"0.4", "0.5"}
    The version of OME-Zarr. The second has shards, and so fewer files.
lossless : bool
    Compress the tiles of an SVS or a TIFF with LZW, and not JPEG.
quality : int, optional
    JPEG quality, from 1 to 100. By default it is chosen for each slide, and is 95 in a plain image.
chunk_size : int, optional
    The size of a chunk in pixels, a multiple of 16. By default it is about 1024.
clear_glass : bool
    Set empty background to the output's fill value, which takes no space.
overwrite : bool
    Replace an output that another job has made, and change an output directory's reference.
manifest : path, optional
    A CSV file of further inputs, with a column `path` and optionally `name` and a row's own choices.
profiles : path, optional
    The directory of `wsinorm inspect`, whose fits are used for the slides that have not changed since.
keep_folders : bool
    Repeat the inputs' subdirectories in the output directory.
pooled : bool
    Give all inputs one fit, as suits patches of one slide.
part : tuple of two ints
    With (i, n), do only the i-th of n shards of the slides, counted from 1.
workers : int, optional
    How many cores to use, by default all. A current Dask client is used instead.
scheduler : str, optional
    The address or the scheduler file of a Dask cluster to use.
dashboard : str or int, optional
    The PORT or HOST:PORT at which to serve the dashboard.
wait : float
    How many seconds to wait for a cluster's first worker.
tls : tuple of three paths
    The authority's certificate, and the client's certificate and key, for a scheduler with TLS.
progress : bool
    Show the progress on standard error.
"""


_PARAMETERS_HEADING = "Parameters\n----------\n"
_RETURNS_HEADING = "\nReturns\n"
_ENTRY = re.compile(r"^(\w+) : .*\n(?: .*\n)+", re.MULTILINE)


def add_shared_parameters[Function: Callable[..., object]](function: Function) -> Function:
    """Complete the Parameters section of a numpydoc docstring with the shared descriptions, in signature order."""
    if not function.__doc__:  # Python was started with -OO.
        return function
    summary, _, body = function.__doc__.partition("\n")
    introduction, _, remainder = textwrap.dedent(body).partition(_PARAMETERS_HEADING)
    own_descriptions, returns_heading, ending = remainder.partition(_RETURNS_HEADING)
    entries = {match[1]: match[0] for match in _ENTRY.finditer(_DESCRIPTIONS + own_descriptions)}
    parameters = "".join(entries[name] for name in function.__annotations__ if name != "return")
    function.__doc__ = f"{summary}\n{introduction}{_PARAMETERS_HEADING}{parameters}{returns_heading}{ending}"
    return function

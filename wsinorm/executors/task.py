"""The entry point of every Dask task. Its imports are minimal, because the scheduler imports it too."""

import io
import pickle
import socket

from wsinorm.errors import ClusterError
from wsinorm.version import __version__


def run_task(client_version: str, pickled_call: io.BytesIO, *input_results: object) -> object:
    """Check this worker's wsinorm version, then unpickle a function with its arguments and call it.

    Every task checks, because a worker may join at any time. `pickled_call` is not `bytes`, because Dask logs and
    displays the repr of a task's arguments, and the pickle can contain a URL's credentials.
    """
    if client_version != __version__:
        raise ClusterError(
            f"a worker on {socket.gethostname()} has wsinorm {__version__}, not {client_version}. "
            "Install the same version everywhere."
        )
    function, arguments = pickle.loads(pickled_call.getvalue())
    return function(*arguments, *input_results)

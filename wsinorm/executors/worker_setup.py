"""The preload script for the worker processes of a local cluster."""

import gc
import signal

from distributed import Worker

from wsinorm._utils import jit


def dask_setup(worker: Worker) -> None:
    """Initialize a worker process. Dask calls this hook after it has imported all preload modules."""
    # Ctrl-C signals the whole process group. Only the parent should handle it, and stop the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    jit.start_without_blas()
    gc.freeze()  # The imported objects live until exit, so no collection needs to visit them.

"""Where tasks run: in the calling thread, in a pool of threads, or on a Dask cluster with its dashboard."""

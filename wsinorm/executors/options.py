"""The options that decide where tasks run."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ExecutorOptions:
    """Each field is the command-line option of the same name, unless it says otherwise."""

    workers: int | None = None
    scheduler: str | None = None
    dashboard: str | int | None = None
    wait: float = 20.0
    #: Dask's `tls_ca_file`, `tls_client_cert` and `tls_client_key`.
    tls: tuple[str | None, str | None, str | None] = (None, None, None)
    #: Whether workers may be processes. Those import the main module again, which a user's script may not survive.
    processes: bool = False

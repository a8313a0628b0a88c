"""A renewable lease that gives each output a single writer, across machines.

Leases are numbered files in the staging directory, OUT.partial. A takeover creates the next number, which only one
contender can do. A holder may be suspended between checking its lease and writing, so on a file system every change
goes through the holder's own run directory. A takeover renames that directory, which fences off the previous holder.
"""

import json
import logging
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from wsinorm.errors import LeaseHeldError
from wsinorm.io import storage

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10.0
EXPIRY_SECONDS = 60.0
#: In an object store, a successful check of the lease is reused for this long.
CHECK_INTERVAL_SECONDS = 0.25
MAX_ACQUIRE_ATTEMPTS = 10

STAGING_SUFFIX = ".partial"
LEASE_NAME_PATTERN = r"lease\.(\d+)"
RUN_DIRECTORY_PATTERN = r"run-[0-9a-f]{32}"
#: The first bytes of every lease file.
LEASE_SIGNATURE = b'{"token": "'
#: A heartbeat is overwritten in place, so all are padded to one length.
_HEARTBEAT_BYTES = 40
_START_TIME_TOLERANCE_SECONDS = 2

#: The tokens of the leases that this process holds or is acquiring.
_active_tokens: set[str] = set()
#: For each token, the monotonic time of its last successful check.
_last_check_times: dict[str, float] = {}


def get_staging_directory(output_path: str) -> str:
    """Return the directory in which the output is built."""
    return output_path + STAGING_SUFFIX  # Unlike an f-string, this keeps a Url's secrets.


class Lease(NamedTuple):
    """The right to modify an output and its staging directory. Every task gets a copy, and writes through it."""

    output: str
    lease_path: str
    token: str

    @property
    def run_directory(self) -> str:
        """The holder's private directory within the staging directory."""
        return f"{get_staging_directory(self.output)}/run-{self.token}"

    @property
    def heartbeat_path(self) -> str:
        """The file that holds the time of the last renewal."""
        return f"{self.run_directory}/heartbeat"

    def is_held(self) -> bool:
        """Return whether the lease file still has this lease's token."""
        return _read_lease_file(self.lease_path).get("token") == self.token

    def check_held(self) -> None:
        """Raise `LeaseHeldError` if the lease was taken over, or is not visible from this host."""
        if not self.is_held():
            raise LeaseHeldError(
                f"{self.output}: a worker on {socket.gethostname()} cannot see this run's lease. Either the output "
                "directory is not mounted there at the same path, or another run has taken the output over."
            )

    def write_file(self, path: str, data: bytes, durable: bool = True) -> None:
        """Check the lease, and write a file.

        Outside the run directory, the write is atomic. Inside it, the file is not durable until it has been synced.
        """
        if storage.is_url(path):
            self._check_held_periodically()
        else:
            self.check_held()
        if self._is_in_run_directory(path):
            storage.make_directory(os.path.dirname(path), root=self.run_directory)
            storage.write_in_place(path, data, durable)
        else:
            storage.make_directory(os.path.dirname(path), root=os.path.dirname(self.output))
            storage.write_bytes(path, data, self.run_directory, durable)

    def remove_file(self, path: str) -> None:
        """Delete one file, if it exists. After a takeover, this deletes nothing."""
        if storage.is_url(path):
            self.check_held()
            storage.remove_file(path)
        elif self._is_in_run_directory(path):
            storage.remove_file(path)
        elif storage.exists(path):
            temporary_path = storage.make_temporary_path(self.run_directory)
            os.rename(path, temporary_path)  # This fails if a takeover has renamed the run directory.
            storage.remove_file(temporary_path)

    def _check_held_periodically(self) -> None:
        """Skip most checks. In an object store each costs one or two requests, which would triple a chunk's time."""
        now = time.monotonic()
        last_check_time = _last_check_times.get(self.token)
        if last_check_time is None or now - last_check_time >= CHECK_INTERVAL_SECONDS:
            self.check_held()
            _last_check_times[self.token] = now

    def _is_in_run_directory(self, path: str) -> bool:
        return path.startswith(f"{self.run_directory}/")


@contextmanager
def hold_lease(output_path: str) -> Iterator[Lease]:
    """Acquire the lease of an output, and renew it until the context exits.

    Raise `LeaseHeldError` if a live run holds it, or if another run takes it over.
    """
    token = uuid.uuid4().hex
    stop_event = threading.Event()
    _active_tokens.add(token)
    try:
        lease = _acquire_lease(output_path, token)
        logger.debug("acquired %s", lease.lease_path)
        heartbeat_thread = threading.Thread(
            target=_send_heartbeats, args=(lease, stop_event), name="wsinorm-lease", daemon=True
        )
        heartbeat_thread.start()
        try:
            _fence_previous_holders(lease)
            yield lease
        except Exception as error:  # Being fenced off can surface as any error.
            if not isinstance(error, LeaseHeldError) and not lease.is_held():
                raise LeaseHeldError(f"{output_path}: another run took it over while this run was stalled.") from error
            raise
        finally:
            stop_event.set()
            heartbeat_thread.join()
            _release_lease(lease)
    finally:
        _active_tokens.discard(token)
        with suppress(OSError):
            os.rmdir(get_staging_directory(output_path))


def _send_heartbeats(lease: Lease, stop_event: threading.Event) -> None:
    while not stop_event.wait(HEARTBEAT_SECONDS):
        heartbeat = json.dumps({"renewed": time.time()}).encode().ljust(_HEARTBEAT_BYTES)
        try:
            lease.write_file(lease.heartbeat_path, heartbeat)
        except Exception as error:
            # Storage backends raise their own types, and none may end the renewals. If the failure persists, the
            # tasks get the same error and report it.
            logger.debug("cannot renew %s: %s", lease.lease_path, error)


def _release_lease(lease: Lease) -> None:
    with suppress(OSError):  # The lease then expires.
        storage.remove_file(lease.heartbeat_path)
        storage.remove_empty_directories(lease.run_directory)
        if lease.is_held():
            storage.remove_file(lease.lease_path)


def _acquire_lease(output_path: str, token: str) -> Lease:
    staging_directory = get_staging_directory(output_path)
    for _ in range(MAX_ACQUIRE_ATTEMPTS):
        storage.make_directory(staging_directory)
        numbers = _list_lease_numbers(staging_directory)
        if numbers:
            current_path = f"{staging_directory}/lease.{numbers[-1]}"
            holder = _read_lease_file(current_path)
            if not holder:
                time.sleep(1)  # Its creator may be about to write its content.
                holder = _read_lease_file(current_path)
            if holder.get("token") == token:  # A previous attempt succeeded, but the store's response was lost.
                return Lease(output_path, current_path, token)
            if holder and _is_holder_alive(holder, Lease(output_path, current_path, holder["token"])):
                raise LeaseHeldError(
                    f"{output_path}: another run is writing it (process {holder['pid']} on {holder['host']}). "
                    f"Wait for that run; if it has died, its lease expires within {EXPIRY_SECONDS:.0f} s."
                )
        lease = _try_create_lease(output_path, max(numbers, default=0) + 1, token)
        if lease is not None:
            return lease
    raise LeaseHeldError(f"{output_path}: other runs keep acquiring its lease. Start only one run for each output.")


def _try_create_lease(output_path: str, number: int, token: str) -> Lease | None:
    """Create the lease file with `number`. Return None if another run won the race."""
    staging_directory = get_staging_directory(output_path)
    lease_path = f"{staging_directory}/lease.{number}"
    try:
        storage.create_new_file(lease_path, _encode_holder(token))
        if _list_lease_numbers(staging_directory)[-1:] == [number]:
            return Lease(output_path, lease_path, token)
        storage.remove_file(lease_path)
    except FileExistsError:
        pass
    except FileNotFoundError:
        # Locally, a run that has just ended removed the directory. In an object store, the bucket is missing.
        if storage.is_url(staging_directory):
            raise
    return None


def _fence_previous_holders(lease: Lease) -> None:
    """Delete the previous leases, and rename their run directories. The one with staged data becomes this run's."""
    staging_directory = get_staging_directory(lease.output)
    current_number = int(lease.lease_path.rpartition(".")[2])
    for number in _list_lease_numbers(staging_directory):
        if number < current_number:
            logger.debug("taking over %s/lease.%d", staging_directory, number)
            storage.remove_file(f"{staging_directory}/lease.{number}")

    previous_directories = [
        f"{staging_directory}/{name}"
        for name in storage.list_directory(staging_directory)
        if re.fullmatch(RUN_DIRECTORY_PATTERN, name)
    ]
    lease.check_held()  # This follows the listing, which therefore cannot include a later holder's directory.
    if storage.is_url(staging_directory):
        for directory in previous_directories:
            storage.remove_file(f"{directory}/heartbeat")
        return

    if previous_directories:
        previous_directories.sort(key=lambda directory: "data" in storage.list_directory(directory))
        os.rename(previous_directories.pop(), lease.run_directory)
    else:
        os.mkdir(lease.run_directory)
    for directory in previous_directories:
        os.rename(directory, f"{lease.run_directory}/{os.path.basename(directory)}")
    lease.check_held()


def _list_lease_numbers(staging_directory: str) -> list[int]:
    matches = (re.fullmatch(LEASE_NAME_PATTERN, name) for name in storage.list_directory(staging_directory))
    return sorted(int(match[1]) for match in matches if match)


def _read_lease_file(path: str) -> dict[str, Any]:
    """Return the fields of a lease file or a heartbeat. The result is empty if the file is missing or malformed."""
    try:
        return dict(json.loads(storage.read_bytes(path)))
    except FileNotFoundError, ValueError, TypeError:
        return {}


def _encode_holder(token: str) -> bytes:
    """Return the content of this process's lease file."""
    holder = {
        "token": token,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "renewed": time.time(),
        "process_table": _get_pid_namespace_id(),
        "born": _get_start_time(psutil.Process()),
    }
    return json.dumps(holder).encode()


def _is_holder_alive(holder: dict[str, Any], lease: Lease) -> bool:
    """Return whether the holder has renewed `lease` recently, and is not known to have exited."""
    if holder["process_table"] == _get_pid_namespace_id() and _has_local_holder_exited(holder):
        return False
    heartbeat = _read_lease_file(lease.heartbeat_path)
    renewal_time = heartbeat.get("renewed", holder["renewed"])
    return bool(time.time() - renewal_time < EXPIRY_SECONDS)


def _has_local_holder_exited(holder: dict[str, Any]) -> bool:
    if holder["pid"] == os.getpid() and holder["token"] not in _active_tokens:
        return True
    try:
        process = psutil.Process(holder["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return True
        # A different start time means that the process ID has been reused.
        return bool(abs(_get_start_time(process) - holder["born"]) > _START_TIME_TOLERANCE_SECONDS)
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def _get_start_time(process: psutil.Process) -> float:
    """Return the start time in seconds since boot, which setting the clock does not change."""
    return float(process.create_time() - psutil.boot_time())


def _get_pid_namespace_id() -> str:
    """Return an ID that two processes share only if each can see the other. Containers can share a host name."""
    namespace_id = socket.gethostname()
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace_id += boot_id + os.readlink("/proc/self/ns/pid")
    return namespace_id

"""The retry policy for requests to HTTP servers and object stores."""

import errno
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import tenacity

from wsinorm.io.urls import Url

logger = logging.getLogger(__name__)

#: Each request to an origin that has responded before is retried for this long.
RETRY_TIMEOUT_SECONDS = 120.0
MIN_RETRY_DELAY_SECONDS = 0.2
MAX_RETRY_DELAY_SECONDS = 5.0
_PERMANENT_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, NotImplementedError, TypeError, ValueError)
_PERMANENT_ERROR_NUMBERS = (errno.EINVAL, errno.ENOSPC)

#: For each origin (a scheme with a host or a bucket), the monotonic time of its last response.
_last_response_times: dict[str, float] = {}


def is_permanent_status(status: object) -> bool:
    """Return whether an HTTP status means that repeating the request cannot succeed."""
    return isinstance(status, int) and 400 <= status < 500 and status not in (408, 425, 429)


def is_permanent_error(error: BaseException) -> bool:
    """Return whether an exception means that repeating the request cannot succeed."""
    return isinstance(error, _PERMANENT_ERRORS) or getattr(error, "errno", None) in _PERMANENT_ERROR_NUMBERS


def call_with_retry[Result](url: Url, request: Callable[[], Result], first_contact_timeout: float = 0.0) -> Result:
    """Return `request()`, retrying transient errors for `RETRY_TIMEOUT_SECONDS` from this call's first failure.

    An origin that has never responded, or that stayed down for a whole timeout, gets only `first_contact_timeout`
    seconds. A mistyped address then fails quickly, and a long outage does not cost every slide a full timeout.
    """
    origin = "/".join(url.split("/")[:3])
    policy = _RetryPolicy(origin, first_contact_timeout)
    retrying = tenacity.Retrying(
        retry=policy.should_retry, wait=policy.get_delay, stop=policy.should_stop, reraise=True
    )
    return retrying(request)


@dataclass
class _RetryPolicy:
    """Tenacity's callbacks for one request. Its own timeouts start at the first attempt, not at the first failure."""

    origin: str
    first_contact_timeout: float
    first_failure_time: float = 0.0
    #: From the first failure to the latest one.
    elapsed_seconds: float = 0.0

    @property
    def remaining_seconds(self) -> float:
        has_responded = self.origin in _last_response_times
        timeout = RETRY_TIMEOUT_SECONDS if has_responded else self.first_contact_timeout
        return timeout - self.elapsed_seconds

    def should_retry(self, state: tenacity.RetryCallState) -> bool:
        """Record the outcome of an attempt, and return whether it was a transient failure."""
        assert state.outcome is not None
        error = state.outcome.exception()
        now = time.monotonic()
        if error is None or is_permanent_error(error):
            _last_response_times[self.origin] = now
            return False
        if not isinstance(error, Exception):  # Such as KeyboardInterrupt.
            return False
        logger.debug("attempt %d of a request to %s failed: %s", state.attempt_number, self.origin, error)
        if state.attempt_number == 1:
            self.first_failure_time = now
        self.elapsed_seconds = now - self.first_failure_time
        return True

    def get_delay(self, state: tenacity.RetryCallState) -> float:
        """Return the seconds until the next attempt, which grow with the length of the outage."""
        delay = min(MIN_RETRY_DELAY_SECONDS + self.elapsed_seconds / 2, MAX_RETRY_DELAY_SECONDS)
        return max(min(delay, self.remaining_seconds), 0.0)

    def should_stop(self, state: tenacity.RetryCallState) -> bool:
        """Return whether the timeout has expired. If so, forget an origin that answered no request meanwhile."""
        if self.remaining_seconds > 0:
            return False
        last_response_time = _last_response_times.get(self.origin)
        if last_response_time is not None and last_response_time < self.first_failure_time:
            _last_response_times.pop(self.origin, None)
        return True

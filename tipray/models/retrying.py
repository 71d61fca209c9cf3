"""Retrying a model function's failed calls. A failure never marks an input as bad."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tipray.core.errors import TiprayError, summarize_error
from tipray.core.logging import get_logger

logger = get_logger(__name__)

FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS, MAX_RETRY_AFTER_SECONDS = 0.25, 60, 600
MAX_ATTEMPTS_FOR_LIKELY_BUG = 3
# A malformed reply also raises these, so they are retried in full once a call has succeeded.
_BUG_TYPES = (TypeError, ValueError, LookupError, AttributeError, NameError, ImportError)


class ModelCallError(TiprayError):
    """One failed call of a model function.

    Attributes
    ----------
    is_likely_bug
        Whether the cause is more probably in the function's code than in a service.
    min_delay
        The seconds that the service asked to wait.
    """

    is_likely_bug = False
    min_delay = 0.0

    @classmethod
    def from_error(cls, error: BaseException) -> ModelCallError:
        """Describe `error` in a form that can be sent to another process."""
        failure = cls(f"raised {type(error).__name__}: {summarize_error(error)}")
        failure.is_likely_bug = isinstance(error, _BUG_TYPES) and not isinstance(error, OSError)
        # As urllib raises it, or as requests and httpx do.
        for response in (error, getattr(error, "response", None)):
            with suppress(AttributeError, KeyError, TypeError, ValueError):
                seconds = int(response.headers["Retry-After"])  # type: ignore[union-attr]
                failure.min_delay = min(seconds, MAX_RETRY_AFTER_SECONDS)
        return failure


def call_with_backoff[Result](
    call: Callable[[], Result],
    max_attempts: int,
    *,
    is_first_call: bool = False,
    sleep: Callable[[float], Any] = time.sleep,
) -> Result:
    """Return ``call()``, which is retried on ``ModelCallError`` with exponential back-off."""
    import tenacity

    backoff = tenacity.wait_exponential_jitter(
        multiplier=FIRST_DELAY_SECONDS, max=MAX_DELAY_SECONDS, jitter=FIRST_DELAY_SECONDS
    )

    def get_error(state: Any) -> ModelCallError:
        return state.outcome.exception()

    def should_stop(state: Any) -> bool:
        is_bug = is_first_call and get_error(state).is_likely_bug
        limit = min(max_attempts, MAX_ATTEMPTS_FOR_LIKELY_BUG) if is_bug else max_attempts
        return state.attempt_number >= limit

    def log_retry(state: Any) -> None:
        delay = state.upcoming_sleep
        logger.warning(f"The model function {get_error(state)}. Retrying in {delay:.1f} s.")

    def raise_final_error(state: Any) -> None:
        raise TiprayError(
            f"stopped after {state.attempt_number} attempts, because the model function "
            f"{get_error(state)}"
            + ". No input was marked as failed: repeat the command to resume"
            * (not is_first_call)
        ) from get_error(state)

    retrying = tenacity.Retrying(
        sleep=sleep,
        retry=tenacity.retry_if_exception_type(ModelCallError),
        stop=should_stop,
        wait=lambda state: max(backoff(state), get_error(state).min_delay),
        before_sleep=log_retry,
        retry_error_callback=raise_final_error,
    )
    return retrying(call)

"""Submit, follow and stop jobs through Ray's Jobs API."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tipray.core.errors import TiprayError, summarize_error
from tipray.core.logging import get_logger
from tipray.core.overrides import override_attributes, override_environment
from tipray.filesystem.credentials import check_no_secret

logger = get_logger(__name__)

DEFAULT_ADDRESS = "http://127.0.0.1:8265"  # the local end of a tunnel to the head
EXIT_STOPPED = 143  # as a shell reports SIGTERM
POLL_INTERVAL_RANGE_SECONDS = (0.25, 5.0)
OUTAGE_TIMEOUT_SECONDS = 120


class _ServerUnreachableError(TiprayError):
    pass


class JobClient:
    """A client of a cluster's Jobs API. It reads the token as Ray's command line does."""

    def __init__(self, address: str | None = None) -> None:
        self.address = _resolve_address(address)
        from ray.job_submission import JobSubmissionClient

        # This variable takes precedence over the `address` argument.
        with (
            self._wrap_request_errors(),
            override_environment({"RAY_API_SERVER_ADDRESS": self.address}),
        ):
            self._client = JobSubmissionClient(self.address)

    def submit_job(self, name: str, entrypoint: str, runtime_env: dict[str, Any]) -> str:
        """Upload `runtime_env`, start the shell command `entrypoint`, and return the job's id."""
        with self._wrap_request_errors():
            return self._client.submit_job(
                entrypoint=entrypoint,
                submission_id=f"{name}-{secrets.token_hex(4)}",
                runtime_env=runtime_env,
            )

    def stream_logs(self, job_id: str, write_log: Callable[[str], None]) -> int:
        """Pass the job's log to `write_log` as it grows, and return the job's exit status."""
        written_length, poll_interval, last_response_time = (
            0,
            POLL_INTERVAL_RANGE_SECONDS[0],
            time.monotonic(),
        )
        while True:
            try:
                with self._wrap_request_errors(job_id):
                    info = self._client.get_job_info(job_id)
                    # A job that never started has no log.
                    log = self._client.get_job_logs(job_id) if info.driver_node_id else ""
            except _ServerUnreachableError:
                if time.monotonic() - last_response_time > OUTAGE_TIMEOUT_SECONDS:
                    raise
            else:
                last_response_time = time.monotonic()
                if len(log) > written_length:
                    write_log(log[written_length:])
                    written_length, poll_interval = len(log), POLL_INTERVAL_RANGE_SECONDS[0]
                if info.status.is_terminal():
                    return _get_exit_status(info)
            time.sleep(poll_interval)
            poll_interval = min(poll_interval * 1.2, POLL_INTERVAL_RANGE_SECONDS[1])

    def stop_job(self, job_id: str) -> bool:
        """Stop the job, wait until it has ended, and return whether it was running."""
        with self._wrap_request_errors(job_id):
            was_running = self._client.stop_job(job_id)
            while was_running and not self._client.get_job_status(job_id).is_terminal():
                time.sleep(POLL_INTERVAL_RANGE_SECONDS[0])
        return was_running

    @contextmanager
    def _wrap_request_errors(self, job_id: str | None = None) -> Iterator[None]:
        from ray.exceptions import AuthenticationError
        from requests import RequestException

        try:
            with override_attributes(logging.getLogger("ray"), handlers=[logging.NullHandler()]):
                yield
        except AuthenticationError:
            raise TiprayError(
                f"{self.address} rejected the token, or none is set: set RAY_AUTH_TOKEN or "
                "RAY_AUTH_TOKEN_PATH to the cluster's, or RAY_AUTH_MODE=disabled if it has none"
            ) from None
        except (ConnectionError, RequestException) as error:
            raise _ServerUnreachableError(
                f"no Ray Jobs API responds at {self.address}: open a tunnel to port 8265 of the "
                "cluster's head, or pass `address=`"
            ) from error
        except (RuntimeError, ValueError) as error:
            if job_id and "status code 404" in str(error):
                raise TiprayError(f"{self.address} has no job {job_id}") from error
            error_type = _ServerUnreachableError if "status code 5" in str(error) else TiprayError
            raise error_type(f"{self.address}: {summarize_error(error)}") from error


def _resolve_address(address: str | None) -> str:
    ray_address = os.environ.get("RAY_ADDRESS", "")
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS")
    address = address or (ray_address if ray_address.startswith("http") else DEFAULT_ADDRESS)
    address = address if "://" in address else f"http://{address}"
    check_no_secret(address)
    if not address.startswith(("http://", "https://")):
        raise TiprayError(
            f"`address=` must be an HTTP URL such as {DEFAULT_ADDRESS}, got {address}"
        )
    return address.rstrip("/")


def _get_exit_status(info: Any) -> int:
    if info.status == "SUCCEEDED":
        return 0
    if info.status == "STOPPED":
        logger.info("The job was stopped. Submit it again to resume.")
        return EXIT_STOPPED
    if not (status := info.driver_exit_code):
        logger.error("tipray: the cluster could not run the job: %s", info.message)
        return 1
    return status if status > 0 else 128 - status

"""Amazon S3 and compatible stores."""

import os
from contextlib import ExitStack

import pyarrow as pa
from pyarrow import fs

from tipray.core.overrides import override_environment
from tipray.filesystem.store import (
    CONNECT_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
    ObjectStore,
    check_uri_options,
    is_in_domains,
)

VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
# The SDK waits 25 ms, doubled each time, so a request fails after about 25 s.
MAX_RETRIES = 10
MAX_CONNECTIONS = 256
# Each makes the SDK request credentials from an AWS service.
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


def open_store(bucket: str, options: dict[str, str]) -> ObjectStore:
    """Create the client directly: ``from_uri`` asks AWS for the region of any bucket."""
    check_uri_options(options, ("region", "scheme", "endpoint_override"))
    endpoints = (options.get("endpoint_override"), *map(os.environ.get, VARIABLES))
    endpoint = next(filter(None, endpoints), None)
    region = options.get("region")
    with ExitStack() as stack:
        if endpoint:
            region = region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
            if not is_in_domains(endpoint, "amazonaws.com", "amazonaws.com.cn"):
                os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
                stack.enter_context(override_environment(dict.fromkeys(_ROLE_VARIABLES)))
        # The client reads its connection limit from Arrow's thread count, once.
        stack.callback(pa.set_io_thread_count, pa.io_thread_count())
        pa.set_io_thread_count(max(pa.io_thread_count(), MAX_CONNECTIONS))
        filesystem = fs.S3FileSystem(
            region=region if endpoint or region else fs.resolve_s3_region(bucket),
            scheme=options.get("scheme"),
            endpoint_override=endpoint,
            # The standard strategy stops retrying once many requests have failed.
            retry_strategy=fs.AwsDefaultS3RetryStrategy(MAX_RETRIES),
            connect_timeout=CONNECT_TIMEOUT_SECONDS,
            request_timeout=REQUEST_TIMEOUT_SECONDS,
            allow_delayed_open=True,  # a small object is one request, not three
        )
    return ObjectStore(filesystem, bucket)

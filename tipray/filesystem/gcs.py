"""Google Cloud Storage."""

import os
from datetime import timedelta
from typing import Any

from pyarrow import fs

from tipray.filesystem.store import (
    REQUEST_TIMEOUT_SECONDS,
    ObjectStore,
    check_uri_options,
    is_in_domains,
)

VARIABLES = ("STORAGE_EMULATOR_HOST", "GOOGLE_APPLICATION_CREDENTIALS")


class GcsStore(ObjectStore):
    """A bucket, with corrections to pyarrow's client."""

    def list_entries(self, path: str, recursive: bool) -> list[Any]:
        # pyarrow's non-recursive listing omits each directory that has no marker object.
        descendants = super().list_entries(path, recursive=True)
        if recursive:
            return descendants
        entries: dict[str, Any] = {}
        for entry in descendants:
            name, _, remainder = entry.path[len(path) + 1 :].partition("/")
            if remainder:
                entries.setdefault(name, fs.FileInfo(f"{path}/{name}", fs.FileType.Directory))
            else:
                entries[name] = entry
        return list(entries.values())

    def read(self, path: str) -> bytes:
        # A random-access file sends its request while it holds the GIL. A stream does not.
        with self.filesystem.open_input_stream(path, compression=None) as stream:
            return stream.read()


def open_store(authority: str, options: dict[str, str]) -> GcsStore:
    """Open ``BUCKET`` or ``anonymous@BUCKET``."""
    check_uri_options(options, ("scheme", "endpoint_override", "retry_limit_seconds", "project_id"))
    user, _, bucket = authority.rpartition("@")
    if user not in ("", "anonymous"):
        raise ValueError("expected gs://BUCKET or gs://anonymous@BUCKET")
    emulator_host, credentials_file = map(os.environ.get, VARIABLES)
    endpoint = options.get("endpoint_override") or emulator_host or ""
    scheme, _, host = endpoint.rstrip("/").rpartition("://")
    default_scheme = "http" if endpoint and endpoint == emulator_host else "https"
    # Default credentials fall back to the metadata server, which only Google's endpoints justify.
    is_third_party = bool(endpoint) and not is_in_domains(endpoint, "googleapis.com")
    # The client's own default is 15 minutes.
    retry_seconds = float(options.get("retry_limit_seconds", REQUEST_TIMEOUT_SECONDS))
    filesystem = fs.GcsFileSystem(
        anonymous=bool(user) or (is_third_party and not credentials_file),
        scheme=options.get("scheme") or scheme or default_scheme,
        endpoint_override=host or None,
        retry_time_limit=timedelta(seconds=retry_seconds),
        project_id=options.get("project_id"),
    )
    return GcsStore(filesystem, bucket)

"""Azure Blob Storage, with or without a hierarchical namespace.

pyarrow reads and lists. Azure's SDK uploads, because pyarrow commits an empty blob as soon as
an output stream is opened, and a killed writer would leave that blob as the file.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

import pyarrow as pa
from azure.core.exceptions import AzureError, ResourceNotFoundError
from azure.storage.blob import BlobClient, BlobServiceClient
from pyarrow import fs

from tipray.core.concurrency import map_with_prefetch
from tipray.filesystem.store import (
    CONNECT_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
    RemoteStore,
    check_uri_options,
    is_in_domains,
)

_CONNECTION_STRING_VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"
_SAS_TOKEN_VARIABLE = "AZURE_STORAGE_SAS_TOKEN"
# The first name of each pair is that of Azure's command line, and the second is adlfs's.
_ACCOUNT_VARIABLES = ("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME")
_KEY_VARIABLES = ("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY")
VARIABLES = (_CONNECTION_STRING_VARIABLE, _SAS_TOKEN_VARIABLE, *_ACCOUNT_VARIABLES, *_KEY_VARIABLES)
AZURE_DOMAINS = ("core.windows.net", "core.usgovcloudapi.net", "core.chinacloudapi.cn")
API_VERSION = "2025-01-05"  # the SDK defaults to its newest, which servers adopt late
MAX_RETRIES = 4  # after 3, 5, 9 and 17 s
DELETE_THREAD_COUNT = 8


@dataclass(frozen=True)
class AzureStore(RemoteStore):
    """A storage account. Paths start with the container's name."""

    client: BlobServiceClient

    def get_file_info(self, path: str) -> Any:
        info = super().get_file_info(path)
        if info.type != fs.FileType.NotFound or "/" not in path:
            return info
        # pyarrow misses the directory "run" if siblings such as "run-2/" and "run.csv" precede it.
        container, _, name = path.partition("/")
        with _wrap_sdk_errors(), suppress(ResourceNotFoundError):
            client = self.client.get_container_client(container)
            if any(client.list_blob_names(name_starts_with=f"{name}/", results_per_page=1)):
                return fs.FileInfo(path, fs.FileType.Directory)
        return info

    def write(self, path: str, content: bytes | pa.Buffer) -> None:
        with _wrap_sdk_errors():
            self._get_blob_client(path).upload_blob(bytes(content), overwrite=True)

    def move(self, source: str, target: str) -> None:
        # A flat namespace has no rename, and the target of a copy is empty until the copy ends.
        self.write(target, self.read(source))
        self.delete_file(source)

    def delete_file(self, path: str) -> None:
        # pyarrow leases the blob first, and the lease of a killed process blocks other writers.
        with _wrap_sdk_errors(), suppress(ResourceNotFoundError):
            self._get_blob_client(path).delete_blob()

    def delete_directory(self, path: str) -> None:
        # pyarrow skips a directory that its `get_file_info` misses.
        files = [entry.path for entry in self.list_entries(path, recursive=True) if entry.is_file]
        list(map_with_prefetch(self.delete_file, files, DELETE_THREAD_COUNT))
        super().delete_directory(path)

    def _get_blob_client(self, path: str) -> BlobClient:
        container, _, name = path.partition("/")
        return self.client.get_blob_client(container, name)


@contextmanager
def _wrap_sdk_errors() -> Iterator[None]:
    try:
        yield
    except AzureError as error:
        raise OSError(error.message) from error


@dataclass(frozen=True)
class _Account:
    """An account's name, the URL of its blob service, and at most one secret."""

    name: str | None
    url: str | None = None
    key: str | None = None
    sas_token: str | None = None


def open_store(authority: str, options: dict[str, str]) -> AzureStore:
    """Open the account of a URI, with the credentials that the environment has for it."""
    check_uri_options(options, ("enable_tls", "credential_kind"))
    if options.get("credential_kind", "anonymous") != "anonymous":
        raise ValueError(f"credential_kind must be anonymous, got {options['credential_kind']}")
    configured = _read_account_from_environment()
    name, url, container = _parse_authority(authority, options, configured)
    is_azure = is_in_domains(url, *AZURE_DOMAINS)
    key = sas_token = None
    if "credential_kind" not in options and configured.name in (None, name):
        key = configured.key
        # A key only signs requests, but a token is sent, and a manifest can name any host.
        sas_token = (
            configured.sas_token if not key and (is_azure or url == configured.url) else None
        )
    # Default credentials fall back to the metadata service, which only Azure's hosts justify.
    is_anonymous = not (key or sas_token) and ("credential_kind" in options or not is_azure)
    account = _Account(name, url, key, sas_token)
    return AzureStore(
        _create_filesystem(account, is_anonymous), container, _create_client(account, is_anonymous)
    )


def _read_account_from_environment() -> _Account:
    if connection_string := os.environ.get(_CONNECTION_STRING_VARIABLE):
        client = BlobServiceClient.from_connection_string(connection_string)
        url, _, sas_token = client.url.partition("?")
        key = getattr(client.credential, "account_key", None)
        return _Account(client.account_name, url.rstrip("/"), key, sas_token or None)
    name, key = (
        next(filter(None, map(os.environ.get, variables)), None)
        for variables in (_ACCOUNT_VARIABLES, _KEY_VARIABLES)
    )
    return _Account(name, None, key, os.environ.get(_SAS_TOKEN_VARIABLE, "").lstrip("?") or None)


def _parse_authority(
    authority: str, options: dict[str, str], configured: _Account
) -> tuple[str, str, str]:
    """Return the account's name, its URL, and the container if `authority` contains it."""
    user, _, host = authority.rpartition("@")
    if is_in_domains(host, *AZURE_DOMAINS):  # [CONTAINER@]ACCOUNT.{blob,dfs}.core.windows.net
        return host.partition(".")[0], f"https://{host.replace('.dfs.', '.blob.', 1)}", user
    if not (name := user or configured.name):
        raise ValueError(
            "expected abfs://CONTAINER@ACCOUNT.dfs.core.windows.net, or the account's name in "
            + _ACCOUNT_VARIABLES[0]
        )
    configured_url = configured.url if name == configured.name else None
    if "." not in host and ":" not in host:  # [ACCOUNT@]CONTAINER
        return name, configured_url or f"https://{name}.blob.{AZURE_DOMAINS[0]}", host
    is_http = options.get("enable_tls") == "false" or configured_url == f"http://{host}/{name}"
    return name, f"{'http' if is_http else 'https'}://{host}/{name}", ""  # [ACCOUNT@]HOST[:PORT]


def _create_filesystem(account: _Account, is_anonymous: bool) -> Any:
    url = urlsplit(str(account.url))
    # pyarrow puts the account's name before a host that starts with a dot, and else in the path.
    host = url.netloc if url.path else url.netloc.removeprefix(str(account.name))
    hosts = {
        "blob_storage_authority": host,
        "dfs_storage_authority": host.replace(".blob.", ".dfs.", 1),
    }
    if is_anonymous:  # the constructor has no parameter for this
        options = {"credential_kind": "anonymous", "enable_tls": str(url.scheme == "https").lower()}
        uri = f"abfs://{account.name}.blob.{AZURE_DOMAINS[0]}?{urlencode(hosts | options)}"
        return fs.FileSystem.from_uri(uri)[0]
    return fs.AzureFileSystem(
        account.name,
        account_key=account.key,
        sas_token=account.sas_token and f"?{account.sas_token}",
        blob_storage_scheme=url.scheme,
        dfs_storage_scheme=url.scheme,
        **hosts,
    )


def _create_client(account: _Account, is_anonymous: bool) -> BlobServiceClient:
    credential: Any = account.sas_token
    if account.key:
        credential = {"account_name": account.name, "account_key": account.key}
    elif not (account.sas_token or is_anonymous):
        from azure.identity import DefaultAzureCredential

        credential = DefaultAzureCredential()
    return BlobServiceClient(
        str(account.url),
        credential,
        api_version=API_VERSION,
        connection_timeout=CONNECT_TIMEOUT_SECONDS,
        read_timeout=REQUEST_TIMEOUT_SECONDS,
        retry_total=MAX_RETRIES,
        retry_connect=MAX_RETRIES,
        retry_read=MAX_RETRIES,
        retry_status=MAX_RETRIES,
        initial_backoff=1,
        increment_base=2,
        random_jitter_range=1,
    )

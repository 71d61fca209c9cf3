"""The cached client of each URI's store."""

import os
import threading
from functools import cache
from importlib import import_module
from types import ModuleType
from urllib.parse import parse_qsl

from tipray.core.errors import TiprayError, summarize_error
from tipray.filesystem.store import RemoteStore

# Each module has `open_store(authority, options)`, and the `VARIABLES` that it depends on.
_MODULES = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "abfs": "azure", "abfss": "azure"}
_open_lock = threading.Lock()
os.register_at_fork(
    before=_open_lock.acquire, after_in_parent=_open_lock.release, after_in_child=_open_lock.release
)


def open_store(scheme: str, authority: str, query: str) -> RemoteStore:
    """Return the store of ``scheme://authority?query``, configured from the environment."""
    with _open_lock:
        variables = _import_store_module(scheme).VARIABLES if scheme in _MODULES else ()
        # A forked process must not use its parent's connections.
        cache_key = (os.getpid(), *map(os.environ.get, variables))
        return _open_store(scheme, authority, query, cache_key)


def _import_store_module(scheme: str) -> ModuleType:
    return import_module(f"tipray.filesystem.{_MODULES[scheme]}")


@cache
def _open_store(scheme: str, authority: str, query: str, _cache_key: object) -> RemoteStore:
    from pyarrow.fs import FileSystem

    uri = f"{scheme}://{authority}" + (f"?{query}" if query else "")
    try:
        if scheme in _MODULES:
            return _import_store_module(scheme).open_store(authority, dict(parse_qsl(query)))
        filesystem, root = FileSystem.from_uri(uri)
        return RemoteStore(filesystem, root or "/")
    except (OSError, ValueError, ImportError) as error:
        raise TiprayError(f"cannot open {uri}: {summarize_error(error)}") from error

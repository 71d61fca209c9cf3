"""Cache directories for processes whose home directory is missing or read-only."""

import os
import stat

# Each library's variable, and the directory that the library uses if the variable is not set.
_COMPILATION_CACHES = {
    "CUPY_CACHE_DIR": "~/.cupy/kernel_cache",
    "TRITON_HOME": "~/.triton",
    "MPLCONFIGDIR": "~/.config/matplotlib",
}
# These are below XDG_CACHE_HOME.
_MODEL_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch"}


def get_private_cache_directory() -> str | None:
    """Return this user's cache directory below the temporary directory, creating it if needed.

    Caches hold executable code, so the result is None if another user owns the path or can
    access it. It is also None if no temporary directory is writable.
    """
    import tempfile

    try:
        directory = os.path.join(tempfile.gettempdir(), f"tipray-cache-{os.getuid()}")
        os.makedirs(directory, mode=0o700, exist_ok=True)
        status = os.lstat(directory)
    except OSError:
        return None
    is_private = status.st_uid == os.getuid() and status.st_mode & 0o777 == 0o700
    return directory if is_private and stat.S_ISDIR(status.st_mode) else None


def redirect_unwritable_caches() -> None:
    """Set the cache variable of each library whose default directory cannot be written.

    Variables that are already set are kept. So is a read-only model cache, which holds models.
    """
    defaults = dict(_COMPILATION_CACHES)
    for variable, name in _MODEL_CACHES.items():
        path = os.path.expanduser(os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), name))
        if not os.path.isdir(path):
            defaults[variable] = path
    for variable, path in defaults.items():
        if variable in os.environ or _is_writable(os.path.expanduser(path)):
            continue
        if directory := get_private_cache_directory():
            os.environ[variable] = os.path.join(directory, variable.lower())


def _is_writable(directory: str) -> bool:
    """Return whether `directory` is writable or can be created."""
    while directory and not os.path.exists(directory):
        directory = os.path.dirname(directory)
    return os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)

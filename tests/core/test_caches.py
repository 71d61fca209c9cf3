"""A read-only install with no writable home directory.

Permissions do not restrict root, so a regular file stands where each directory would be created.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tipray
from tests.support.synthetic_data import make_labelled_logits
from tipray.core.caches import get_private_cache_directory, redirect_unwritable_caches

PACKAGE_DIRECTORY = Path(tipray.__file__).parent
CACHE_VARIABLES = ("CUPY_CACHE_DIR", "TRITON_HOME", "MPLCONFIGDIR", "HF_HOME", "TORCH_HOME")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Make HOME unwritable, and return the path of the private cache directory."""
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in (*CACHE_VARIABLES, "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.setenv(name, "")  # so that monkeypatch restores what tipray sets
        monkeypatch.delenv(name)
    return tmp_path / f"tipray-cache-{os.getuid()}"


def test_read_only_install_scores_and_caches_privately(tmp_path, cache_directory):
    package = tmp_path / "site" / "tipray"
    shutil.copytree(PACKAGE_DIRECTORY, package, ignore=shutil.ignore_patterns("__pycache__"))
    for directory, _, _ in package.walk():
        (directory / "__pycache__").touch()
    ids = [f"image-{index}" for index in range(50)]
    np.savez(tmp_path / "pool.npz", logits=make_labelled_logits(50)[0], ids=ids)
    arguments = ["score", tmp_path / "pool.npz", "--method", "gini", "--out", tmp_path / "run"]
    result = subprocess.run(
        [sys.executable, "-m", "tipray", *arguments],
        cwd=package.parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert tipray.Run.open(tmp_path / "run").facts.ranked == 50
    assert list(cache_directory.rglob("*.nbi"))
    assert cache_directory.stat().st_mode & 0o777 == 0o700


def test_function_compiles_without_any_cache_directory(cache_directory):
    from tipray.core.jit import jit_compile

    cache_directory.touch()
    namespace = {}
    exec("def increment(value): return value + 1", namespace)  # it has no file to cache beside
    assert jit_compile(namespace["increment"])(1) == 2


def test_only_jit_compile_enables_numba_cache():
    files = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if "cache=True" in path.read_text()]
    assert [path for path in files if "numba" in path.read_text()] == [
        PACKAGE_DIRECTORY / "core" / "jit.py"
    ]


def test_cache_directory_that_others_can_write_is_not_used(cache_directory, tmp_path):
    cache_directory.mkdir()
    cache_directory.chmod(0o777)
    assert get_private_cache_directory() is None
    cache_directory.chmod(0o700)
    assert get_private_cache_directory() == str(cache_directory)
    cache_directory.symlink_to(cache_directory.rename(tmp_path / "elsewhere"))
    assert get_private_cache_directory() is None


def test_library_caches_move_only_if_unset_and_unwritable(cache_directory, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("HOME", str(tmp_path))
        redirect_unwritable_caches()
    assert not set(CACHE_VARIABLES) & set(os.environ)
    monkeypatch.setenv("HF_HOME", "/models")
    redirect_unwritable_caches()
    assert os.environ["HF_HOME"] == "/models"
    for name in set(CACHE_VARIABLES) - {"HF_HOME"}:
        assert Path(os.environ[name]).parent == cache_directory

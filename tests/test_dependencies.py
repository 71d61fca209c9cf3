"""pyproject.toml declares every distribution that the source imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DEVELOPMENT_EXTRAS = {"dev", "bench"}
# Modules whose distribution `dev` does not install on every platform.
OPTIONAL_DISTRIBUTIONS = {
    "cupy": ["cupy-cuda13x"],
    "cupyx": ["cupy-cuda13x"],
    "nvidia": ["nvidia-nvimgcodec-cu13"],
    "dnn_tip": ["dnn-tip"],
}


def find_imported_modules(directory):
    modules = set()
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    top_level_modules = {name.partition(".")[0] for name in modules}
    return top_level_modules - sys.stdlib_module_names - {"tipray", "tests", "benchmarks"}


@pytest.fixture(scope="module")
def distributions():
    return packages_distributions() | OPTIONAL_DISTRIBUTIONS


@pytest.mark.parametrize("directory", ["tipray", "tests", "benchmarks"])
def test_every_import_is_declared(directory, distributions):
    extras = set(EXTRAS) - DEVELOPMENT_EXTRAS if directory == "tipray" else EXTRAS
    requirements = [*PROJECT["dependencies"], *(text for name in extras for text in EXTRAS[name])]
    declared = {canonicalize_name(Requirement(text).name) for text in requirements}
    undeclared = {
        module
        for module in find_imported_modules(ROOT / directory)
        if declared.isdisjoint(map(canonicalize_name, distributions.get(module, [])))
    }
    assert not undeclared


def test_ray_version_is_bounded_because_private_names_are_used():
    (ray,) = (item for item in map(Requirement, PROJECT["dependencies"]) if item.name == "ray")
    assert any(specifier.operator == "<" for specifier in ray.specifier)
    assert "unittest" not in "".join(path.read_text() for path in ROOT.glob("tipray/**/*.py"))

"""The local Python files that a model file imports, found without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path

from tipray.core.errors import TiprayError, summarize_error


def find_model_sources(model: str, directory: Path) -> set[Path]:
    """Return the source files of the spec `model` and, transitively, of its local imports.

    As when a model is loaded, imports are resolved beside ``file.py:function``, and in the working
    `directory` for ``package.module:function``. Other specs have no source files.
    """
    source, _, function = model.rpartition(":")
    if not function.isidentifier() or "://" in model:
        return set()
    if source.endswith(".py"):
        pending = [directory / source]
        root = pending[0].parent
        _check_defines_name(pending[0], function)
    else:
        root, pending = directory, list(_iter_module_files(directory, source))
    sources: set[Path] = set()
    while pending:
        if (file := pending.pop()) not in sources:
            sources.add(file)
            pending += _iter_imported_files(file, root)
    return sources


def _parse_file(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file.name)
    except SyntaxError as error:
        raise TiprayError(f"{file} is not valid Python: {summarize_error(error)}") from None


def _check_defines_name(file: Path, name: str) -> None:
    names = {
        getattr(node, field, None)
        for node in ast.walk(_parse_file(file))
        for field in ("name", "asname", "id")
    }
    if names.isdisjoint({name, "*", "__getattr__"}):
        raise TiprayError(f"{file} has no function {name!r}")


def _iter_imported_files(file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(_parse_file(file)):
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    yield from _iter_module_files(root, alias.name)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                base = file.parents[level - 1] if level else root
                for alias in aliases:  # each name may be a submodule
                    yield from _iter_module_files(base, f"{module or ''}.{alias.name}")
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(module_name))],
            ):
                yield from _iter_module_files(root, module_name)


def _iter_module_files(base: Path, module_name: str) -> Iterator[Path]:
    """Yield the files below `base` that importing the dotted `module_name` runs."""
    for part in filter(str.isidentifier, module_name.split(".")):
        base /= part
        yield from filter(Path.is_file, (base / "__init__.py", base.with_suffix(".py")))

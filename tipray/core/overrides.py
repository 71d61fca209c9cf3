"""Temporary changes to process-wide settings that libraries offer no parameter for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment `variables` within the block. A value of None unsets the variable."""
    previous_values = {name: os.environ.get(name) for name in variables}
    _update_environment(variables)
    try:
        yield
    finally:
        _update_environment(previous_values)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def override_attributes(target: object, **attributes: Any) -> Iterator[None]:
    """Set `attributes` on `target` within the block. Each one must already exist."""
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield

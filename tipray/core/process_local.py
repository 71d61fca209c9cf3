"""A value that each process creates for itself."""

import os
from collections.abc import Callable
from typing import Any


class ProcessLocal[Value]:
    """Calls `create` on first use in each process. Its value is never pickled or copied."""

    def __init__(self, create: Callable[[], Value]) -> None:
        self.create = create
        # A parent's value is kept after a fork, because its finalizer would act on shared handles.
        self._values_by_pid: dict[int, Value] = {}

    def get(self) -> Value:
        """Return this process's value."""
        if (pid := os.getpid()) not in self._values_by_pid:
            self.set(self.create())
        return self._values_by_pid[pid]

    def set(self, value: Value) -> None:
        """Use `value` in this process, in place of calling `create`."""
        self._values_by_pid[os.getpid()] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, (self.create,)

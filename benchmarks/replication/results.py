"""The results of a replication, with one value for each seed."""

from collections import defaultdict
from typing import Any

import numpy as np

Column = tuple[str, str]  # a subject and one of its pools


def is_saved(subject: str) -> bool:
    return ":" not in subject


class Results:
    def __init__(self) -> None:
        self._values: dict[str, dict[Column, dict[str, list[Any]]]] = defaultdict(dict)

    def add(self, experiment: str, subject: str, pool: str, row: str, value: Any) -> None:
        self._values[experiment].setdefault((subject, pool), {}).setdefault(row, []).append(value)

    def get_columns(self, experiment: str, *, saved: bool | None = None) -> list[Column]:
        table = self._values[experiment]
        return [column for column in table if saved in (None, is_saved(column[0]))]

    def get_row_names(self, experiment: str, columns: list[Column]) -> list[str]:
        table = self._values[experiment]
        return list(dict.fromkeys(row for column in columns for row in table[column]))

    def get_values(self, experiment: str, column: Column, row: str) -> list[Any]:
        return self._values[experiment][column].get(row, [])

    def compute_mean(self, experiment: str, column: Column, row: str) -> Any:
        return np.mean(self.get_values(experiment, column, row), axis=0)

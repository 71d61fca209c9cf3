"""The result of inference for consecutive inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipray.data.output_format import LOGITS


@dataclass(frozen=True)
class Predictions:
    """Mutable arrays on the host, with a row per input.

    Attributes
    ----------
    outputs
        Float32 logits and float16 evidence by name. They are zero for a failed input.
    failure_reasons
        An object array: the reason why an input failed, or None.
    content_hashes
        The uint64 hash of each encoded input, or 0 where it could not be read.
    """

    outputs: dict[str, np.ndarray]
    failure_reasons: np.ndarray
    content_hashes: np.ndarray

    @classmethod
    def allocate(cls, row_count: int, shapes: Mapping[str, tuple[int, ...]]) -> Predictions:
        """Return zeros for `row_count` inputs, where `shapes` has one row's shape by name."""
        outputs = {
            name: np.zeros((row_count, *shape), np.float32 if name == LOGITS else np.float16)
            for name, shape in shapes.items()
        }
        return cls(outputs, np.full(row_count, None), np.zeros(row_count, np.uint64))

    @classmethod
    def concatenate(cls, parts: Sequence[Predictions]) -> Predictions:
        """Join one or more parts."""
        if len(parts) == 1:
            return parts[0]
        names = parts[0].outputs
        return cls(
            {name: np.concatenate([part.outputs[name] for part in parts]) for name in names},
            np.concatenate([part.failure_reasons for part in parts]),
            np.concatenate([part.content_hashes for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.failure_reasons)

    @property
    def logits(self) -> np.ndarray:
        return self.outputs[LOGITS]

    @property
    def is_valid(self) -> np.ndarray:
        """A mask of the inputs that did not fail."""
        return ~self.failure_reasons.astype(bool)

    @property
    def is_finite(self) -> np.ndarray:
        """A mask of the valid rows with usable outputs. A masked class may be minus infinity."""
        is_finite = self.is_valid
        for name, values in self.outputs.items():
            if name == LOGITS:
                is_finite &= np.isfinite(values.max(1))
            else:  # NumPy tests float16 one value at a time, but can test its bits in bulk
                magnitudes = values.view(np.uint16).reshape(len(values), -1) & 0x7FFF
                is_finite &= magnitudes.max(1, initial=0) < 0x7C00
        return is_finite

    def set_outputs(self, indices: Any, outputs: Mapping[str, np.ndarray]) -> None:
        """Overwrite the outputs of the rows at `indices`."""
        for name, values in outputs.items():
            self.outputs[name][indices] = values

    def set_rows(self, indices: Any, other: Predictions) -> None:
        """Overwrite the rows at `indices` with all the rows of `other`."""
        self.set_outputs(indices, other.outputs)
        self.failure_reasons[indices] = other.failure_reasons
        self.content_hashes[indices] = other.content_hashes

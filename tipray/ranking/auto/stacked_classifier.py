"""What `auto` fits on labelled data: a stacked classifier, and statistics of that data."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tipray.data.batch import Batch
from tipray.kernels.devices import move_like
from tipray.ranking.auto.evidence import SOURCES
from tipray.ranking.auto.evidence.logits import LOGITS
from tipray.ranking.auto.projection import apply_projection
from tipray.ranking.auto.row_transforms import compute_split_sqrt
from tipray.store.monitor import Arrays

EMBEDDING, SCORES = "embedding", "scores"

type BlockTransforms = Mapping[str, Callable[[np.ndarray], np.ndarray]]


@dataclass(frozen=True, eq=False)
class StackedClassifier:
    """A weighted sum of every source's base classifiers, as `fitting` stores it in `arrays`."""

    arrays: Arrays

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def get_array_group(self, group: str) -> Arrays:
        """Return the arrays named ``GROUP.NAME``, by name."""
        prefix = f"{group}."
        return {
            name.removeprefix(prefix): array
            for name, array in self.arrays.items()
            if name.startswith(prefix)
        }

    @cached_property
    def parameters(self) -> dict[str, Arrays]:
        """Return the parameters of each source in use, by name."""
        groups = {name: self.get_array_group(f"source.{name}") for name in SOURCES}
        return {name: group for name, group in groups.items() if group}

    @property
    def evidence_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.parameters if name != LOGITS)

    @property
    def class_priors(self) -> np.ndarray:
        return self["class_priors"]

    @property
    def validation_row_count(self) -> int:
        return int(self["class_counts"].sum())

    def compute_expected_value(self, name: str, class_priors: np.ndarray) -> np.ndarray:
        """Return the validation mean of the quantity `name`, reweighted to `class_priors`."""
        # There is a mean for each class with validation rows, and one for all other classes.
        weights = class_priors[self["class_counts"] > 0]
        return np.append(weights, 1 - weights.sum()) @ self[f"means.{name}"]

    def calibrate_log_odds(self, log_odds: np.ndarray) -> np.ndarray:
        """Apply the Platt scaling that was fitted on validation to error `log_odds`."""
        slope, intercept = self["platt"]
        return slope * log_odds + intercept

    def compute_class_scores(
        self,
        blocks: Blocks,
        transforms: BlockTransforms | None = None,
        source_names: Container[str] = SOURCES,
    ) -> np.ndarray:
        """Return calibrated class scores (rows, classes) under the validation class priors."""
        scores = None
        for name, parameters in self.parameters.items():
            if name not in source_names or not (weights := self[f"weights.{name}"]).any():
                continue
            block = blocks[name]
            if transforms and name in transforms:
                block = transforms[name](block)
            classifiers = SOURCES[name].get_base_classifiers(parameters)
            for index in np.flatnonzero(weights):
                term = weights[index] * classifiers[index](block)
                term += move_like(self["bias"], term) if scores is None else scores
                scores = term
        assert scores is not None
        return scores


class Blocks(dict[str, np.ndarray]):
    """The block of each source for `batch`, and its ``embedding``, computed on first access.

    The embedding, in which pools are compared, concatenates the blocks of features. Without
    features it is a projection of the logits.
    """

    def __init__(self, classifier: StackedClassifier, batch: Batch) -> None:
        self.classifier, self.batch = classifier, batch

    def __missing__(self, name: str) -> np.ndarray:
        if name == EMBEDDING:
            self[name] = self._compute_embedding()
        else:
            self[name] = SOURCES[name].compute_block(self.classifier.parameters[name], self.batch)
        return self[name]

    def select_rows(self, row_indices: np.ndarray) -> Blocks:
        """Return the blocks of the rows at `row_indices`, without recomputing them."""
        selected = Blocks(self.classifier, self.batch.take(row_indices))
        selected.update({name: block[row_indices] for name, block in self.items()})
        return selected

    def _compute_embedding(self) -> np.ndarray:
        parts = [self[name] for name in self.classifier.parameters if SOURCES[name].is_embedding]
        if not parts:
            projection = self.classifier.get_array_group("logit_projection")
            return apply_projection(projection, compute_split_sqrt(self[LOGITS]))
        return np.hstack(parts) if len(parts) > 1 else parts[0]

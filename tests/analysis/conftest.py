from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest

import tipray

CLASS_NAMES = ["ant", "bee", "cow", "dog"]
FEATURE_WIDTH = 16


@dataclass
class SyntheticPool:
    """A linear model's outputs. Planted rows have weaker features, offset in one direction."""

    is_planted: np.ndarray
    labels: np.ndarray
    logits: np.ndarray
    features: np.ndarray
    properties: np.ndarray

    @classmethod
    def create(cls, row_count, planted_fraction=0.0, seed=0):
        rng = np.random.default_rng(seed)
        is_planted = rng.random(row_count) < planted_fraction
        labels = rng.integers(len(CLASS_NAMES), size=row_count)
        features = rng.standard_normal((row_count, FEATURE_WIDTH), np.float32)
        features[np.arange(row_count), labels] += np.where(is_planted, 0.3, 3)
        features[is_planted, -1] += 6
        properties = rng.uniform(0.3, 0.7, (row_count, 6))
        properties[is_planted, 0] /= 4
        properties[:, 4:] = 32
        return cls(is_planted, labels, 3 * features[:, :4], features, properties.astype(np.float16))

    def to_outputs(self, *, has_properties=False, **options):
        outputs = tipray.Outputs(
            self.logits, features=self.features, classes=CLASS_NAMES, **options
        )
        if has_properties:
            outputs.evidence["properties"] = self.properties
        return outputs

    def to_table(self, **columns):
        logits = pa.FixedSizeListArray.from_arrays(self.logits.ravel(), len(CLASS_NAMES))
        return pa.table({"logits": logits, **columns})

    def assign_groups(self, group_count=8):
        """Return 0 for planted rows, and a random other group for the rest."""
        others = np.random.default_rng(1).integers(1, group_count, len(self.labels))
        return np.where(self.is_planted, 0, others)

    @property
    def is_error(self):
        return self.logits.argmax(1) != self.labels


@pytest.fixture(scope="session")
def create_pool():
    return SyntheticPool.create


@pytest.fixture(scope="session")
def pool():
    return SyntheticPool.create(3000, 0.08, seed=1)


@pytest.fixture(scope="session")
def monitor():
    validation = SyntheticPool.create(1500)
    outputs = validation.to_outputs(labels=validation.labels, has_properties=True)
    return tipray.fit(validation=outputs, correct_clusters=1, error_clusters=1)

"""The model's penultimate activations, classified by class prototypes and by probes."""

from functools import partial

import numpy as np

from tipray.data.batch import FEATURES, Batch
from tipray.kernels.linear_algebra import apply_affine, center_rows, normalize_rows
from tipray.ranking.auto.evidence import probes
from tipray.ranking.auto.evidence.source import BaseClassifier
from tipray.ranking.auto.projection import apply_projection, fit_projection
from tipray.ranking.auto.row_transforms import compute_signed_sqrt
from tipray.store.monitor import Arrays

MAX_PROJECTION_ROWS = 20_000
MIN_PROBE_ROWS_PER_CLASS = 20


class Features:
    """A source whose block is the principal components of square-rooted features.

    Its base classifiers learn from the training sample if that has the features, and otherwise
    from the validation sample, where their scores are computed out of fold.
    """

    name = FEATURES
    is_costly = False
    is_embedding = True
    shifts_like_logits = False
    min_weight = 0.0

    def fit(
        self, train: Batch | None, validation: Batch, row_count: int
    ) -> tuple[Arrays, list[np.ndarray]]:
        batch = train if train is not None and self.name in train.evidence else validation
        labels, class_count = batch.labels, batch.logits.shape[1]
        assert labels is not None
        roots = compute_signed_sqrt(batch.evidence[self.name][:MAX_PROJECTION_ROWS])
        parameters = fit_projection(roots, class_count)
        block = self.compute_block(parameters, batch)
        class_sums = np.zeros((class_count, block.shape[1]), np.float32)
        np.add.at(class_sums, labels, block)
        parameters["prototypes"] = normalize_rows(class_sums)
        use_probes = len(block) >= MIN_PROBE_ROWS_PER_CLASS * class_count
        if use_probes:
            parameters |= probes.fit_probes(block, labels, class_count)
        if batch is not validation:
            head = self.compute_block(parameters, validation.slice_rows(slice(row_count)))
            return parameters, [
                classify(head) for classify in self.get_base_classifiers(parameters)
            ]

        head, head_labels = block[:row_count], labels[:row_count]
        similarities = compute_prototype_similarities(parameters, head)
        leave_one_out_prototypes = normalize_rows(class_sums[head_labels] - head)
        similarities[np.arange(len(head)), head_labels] = np.sum(
            normalize_rows(head) * leave_one_out_prototypes, 1
        )
        scores = [center_rows(similarities)]
        if use_probes:
            scores += probes.predict_out_of_fold(block, labels, class_count, row_count)
        return parameters, scores

    def compute_block(self, parameters: Arrays, batch: Batch) -> np.ndarray:
        return apply_projection(parameters, compute_signed_sqrt(batch.evidence[self.name]))

    def get_base_classifiers(self, parameters: Arrays) -> list[BaseClassifier]:
        classifiers = [_compute_prototype_scores]
        if probes.has_probes(parameters):
            classifiers += probes.PROBES
        return [partial(classify, parameters) for classify in classifiers]


def compute_prototype_similarities(parameters: Arrays, block: np.ndarray) -> np.ndarray:
    """Return the cosine between each row and each class mean, or 0 for a class with no rows."""
    prototypes = parameters["prototypes"]
    return apply_affine(normalize_rows(block), prototypes, np.zeros(len(prototypes), np.float32))


def _compute_prototype_scores(parameters: Arrays, block: np.ndarray) -> np.ndarray:
    # Centering the prototypes centers the scores, without a pass over them.
    centered = parameters["prototypes"] - parameters["prototypes"].mean(0)
    return compute_prototype_similarities({"prototypes": centered}, block)

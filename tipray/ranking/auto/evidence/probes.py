"""Two small classifiers on features: a one-layer network, and a kernel vote of centroids."""

import numpy as np

from tipray.kernels.linear_algebra import (
    apply_affine,
    center_rows,
    normalize_rows,
    softmax,
    sum_exponentials_by_group,
)
from tipray.kernels.products import as_contiguous_float32
from tipray.store.monitor import Arrays

HIDDEN_UNITS = 256
MAX_STEPS, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 1500, 256, 5e-3, 1e-4
INPUT_NOISE = 0.6  # in standard deviations of the input; it simulates covariate shift
KERNEL_CONCENTRATION = 30  # a centroid's vote is exp(KERNEL_CONCENTRATION * cosine)
CENTROID_COUNT, KMEANS_ITERATION_COUNT = 2048, 3
FOLD_COUNT = 4


def fit_probes(block: np.ndarray, labels: np.ndarray, class_count: int) -> Arrays:
    """Fit both probes on `block`, whose rows are in random order with about unit variance."""
    return _fit_network(block, labels, class_count) | _fit_centroids(block, labels, class_count)


def has_probes(parameters: Arrays) -> bool:
    """Return whether `parameters` include those of `fit_probes`."""
    return "centroids" in parameters


def compute_network_scores(parameters: Arrays, block: np.ndarray) -> np.ndarray:
    """Return the network's class scores, which its output layer centers."""
    hidden = apply_affine(block, parameters["hidden"], parameters["hidden_bias"])
    np.maximum(hidden, 0, out=hidden)
    return apply_affine(hidden, parameters["output"], parameters["output_bias"])


def compute_vote_scores(parameters: Arrays, block: np.ndarray) -> np.ndarray:
    """Return the centered logarithm of each class's kernel density."""
    # No cosine is below -1, so the exponentials stay within float32.
    votes = sum_exponentials_by_group(
        normalize_rows(block),
        parameters["centroids"],
        parameters["centroid_log_weights"],
        parameters["centroid_starts"],
    )
    votes += np.float32(1e-3) * votes.mean(1, keepdims=True)
    return center_rows(np.log(votes, out=votes))


PROBES = (compute_network_scores, compute_vote_scores)


def predict_out_of_fold(
    block: np.ndarray, labels: np.ndarray, class_count: int, row_count: int
) -> list[np.ndarray]:
    """Return each probe's cross-validated scores for the first `row_count` rows of `block`."""
    head = block[:row_count]
    scores = [np.empty((len(head), class_count), np.float32) for _ in PROBES]
    for fold in range(FOLD_COUNT):
        is_training = np.arange(len(block)) % FOLD_COUNT != fold
        parameters = fit_probes(block[is_training], labels[is_training], class_count)
        for probe_scores, classify in zip(scores, PROBES, strict=True):
            probe_scores[fold::FOLD_COUNT] = classify(parameters, head[fold::FOLD_COUNT])
    return scores


def _fit_centroids(block: np.ndarray, labels: np.ndarray, class_count: int) -> Arrays:
    """Summarize each class by spherical k-means, which bounds the cost of the vote."""
    centroid_groups, weight_groups = [], []
    for label in range(class_count):
        directions = normalize_rows(block[labels == label])
        centroids = directions[: max(CENTROID_COUNT // class_count, 1)]
        memberships = np.eye(len(centroids), dtype=np.float32)
        for _ in range(KMEANS_ITERATION_COUNT if len(centroids) < len(directions) else 0):
            assignments = (directions @ centroids.T).argmax(1)
            memberships = np.eye(len(centroids), dtype=np.float32)[assignments]
            centroids = normalize_rows(memberships.T @ directions + np.float32(1e-3) * centroids)
        centroid_groups.append(centroids)
        weight_groups.append((memberships.sum(0) + 1e-3) / max(len(directions), 1))
    return {
        "centroids": KERNEL_CONCENTRATION * np.concatenate(centroid_groups),
        "centroid_log_weights": as_contiguous_float32(np.log(np.concatenate(weight_groups))),
        "centroid_starts": np.cumsum([0, *map(len, centroid_groups)]),
    }


def _fit_network(block: np.ndarray, labels: np.ndarray, class_count: int) -> Arrays:
    """Train one hidden layer by Adam, with new input noise in every batch."""
    rng, width = np.random.default_rng(0), block.shape[1]
    network = {
        "hidden": as_contiguous_float32(rng.normal(0, width**-0.5, (HIDDEN_UNITS, width))),
        "hidden_bias": np.zeros(HIDDEN_UNITS, np.float32),
        "output": np.zeros((class_count, HIDDEN_UNITS), np.float32),
        "output_bias": np.zeros(class_count, np.float32),
    }
    moments = {name: np.zeros((2, *array.shape), np.float32) for name, array in network.items()}
    step_count = min(MAX_STEPS, 50 + len(block) // 8)
    for step in range(1, step_count + 1):
        row_indices = rng.integers(len(block), size=BATCH_SIZE)
        noise = INPUT_NOISE * rng.standard_normal((BATCH_SIZE, width), np.float32)
        gradients = _compute_gradients(network, block[row_indices] + noise, labels[row_indices])
        learning_rate = LEARNING_RATE * (1 - step / step_count) * (1 - 0.99**step) ** 0.5
        for name, gradient in gradients.items():
            first_moment, second_moment = moments[name]
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += 0.01 * (gradient * gradient + 1e-16 - second_moment)
            network[name] -= learning_rate * first_moment / np.sqrt(second_moment)
    for name in ("output", "output_bias"):
        network[name] -= network[name].mean(0)
    return network


def _compute_gradients(network: Arrays, inputs: np.ndarray, labels: np.ndarray) -> Arrays:
    hidden = np.maximum(inputs @ network["hidden"].T + network["hidden_bias"], 0)
    output_gradient = softmax(hidden @ network["output"].T + network["output_bias"])
    output_gradient[np.arange(len(labels)), labels] -= 1
    output_gradient /= len(labels)
    hidden_gradient = output_gradient @ network["output"] * (hidden > 0)
    return {
        "hidden": hidden_gradient.T @ inputs + WEIGHT_DECAY * network["hidden"],
        "hidden_bias": hidden_gradient.sum(0),
        "output": output_gradient.T @ hidden + WEIGHT_DECAY * network["output"],
        "output_bias": output_gradient.sum(0),
    }

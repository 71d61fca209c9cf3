"""A row-by-row float64 reference implementation of DeepFPC."""

import numpy as np

from tipray.kernels import BoxTables


def compute_angle(first, second):
    """Return the angle in extended precision. A zero vector is orthogonal to every vector."""
    first, second = first.astype(np.longdouble), second.astype(np.longdouble)
    if not first.any() or not second.any():
        return np.pi / 2
    first, second = first / np.sqrt(first @ first), second / np.sqrt(second @ second)
    return float(2 * np.arcsin(min(np.sqrt(np.sum((first - second) ** 2)) / 2, 1)))


def compute_uncertainties(logits):
    shifted = logits.astype(np.longdouble) - logits.max(1, keepdims=True)
    probabilities = np.exp(shifted) / np.exp(shifted).sum(1, keepdims=True)
    ordered = np.sort(probabilities, 1)
    return {
        "gini": 1 - np.sum(probabilities**2, 1),
        "msp": 1 - ordered[:, -1],
        "margin": 1 - (ordered[:, -1] - ordered[:, -2]),
        "entropy": -np.sum(probabilities * np.log(probabilities), 1),
    }


def compute_box_membership(logits, boxes):
    """Return, for each row, correct box membership, error box membership and DistFPC."""
    in_correct, in_error, dist_fpc = [], [], []
    for row in logits.astype(np.float64):
        predicted = row.argmax()
        correct = slice(*boxes.correct_starts[predicted : predicted + 2])
        errors = slice(*boxes.error_starts[predicted : predicted + 2])
        for memberships, bounds in (
            (in_correct, boxes.correct_bounds[correct]),
            (in_error, boxes.error_bounds[errors]),
        ):
            memberships.append(
                any(((lower <= row) & (row <= upper)).all() for lower, upper in bounds)
            )
        products = [
            np.linalg.norm(row - center) * compute_angle(row, center)
            for center in boxes.centroids[errors]
        ]
        dist_fpc.append(min(products, default=np.inf))
    return np.array(in_correct), np.array(in_error), np.array(dist_fpc)


def compute_verdicts(logits, boxes):
    in_correct, in_error, _ = compute_box_membership(logits, boxes)
    return np.select(
        [in_error & ~in_correct, in_correct & ~in_error], ["reject", "accept"], "uncertain"
    )


def make_edge_cases(width, seed=0, row_count=120):
    """Return boxes, and rows inside them, on their faces, one ulp outside and near centroids."""
    random = np.random.default_rng(seed)

    def make_boxes(counts):
        box_classes = np.repeat(np.arange(width), counts)
        centers = random.normal(size=(len(box_classes), width)) + 8 * np.eye(width)[box_classes]
        half_widths = random.uniform(0.5, 2, centers.shape)
        bounds = np.stack([centers - half_widths, centers + half_widths], 1).astype(np.float32)
        return np.r_[0, np.cumsum(counts)], bounds

    # Some classes have no boxes, and one has more centroids than a vector has lanes.
    correct = make_boxes(np.r_[2, random.integers(0, 3, width - 1)])
    errors = make_boxes(np.r_[35, random.integers(0, 3, width - 1)])
    boxes = BoxTables(*correct, *errors, errors[1].mean(1))
    all_bounds = np.concatenate([correct[1], errors[1]])
    lower, upper = all_bounds[random.integers(len(all_bounds), size=row_count)].transpose(1, 0, 2)
    logits = random.uniform(lower, upper).astype(np.float32).clip(lower, upper)
    for index, row in enumerate(logits):
        column = (random.integers(width), width - 1, 0)[index % 3]
        face, direction = ((lower, -np.inf), (upper, np.inf))[index // 3 % 2]
        on_face = face[index, column]
        row[column] = (row[column], on_face, np.nextafter(on_face, np.float32(direction)))[
            index // 6 % 3
        ]
    centroid = boxes.centroids[0]
    special = [centroid, 2 * centroid, centroid + np.float32(1e-4), 0 * centroid, 0 * centroid + 3]
    return np.vstack([logits, special, random.normal(0, 5, (30, width))]).astype(np.float32), boxes


def assert_scan_matches_reference(result, logits, boxes):
    in_correct, in_error, dist_fpc = compute_box_membership(logits, boxes)
    assert 0 < in_error.sum() < len(logits)
    np.testing.assert_array_equal(result.prediction, logits.argmax(1))
    np.testing.assert_array_equal(result.in_correct_box, in_correct)
    np.testing.assert_array_equal(result.in_error_box, in_error)
    np.testing.assert_allclose(result.dist_fpc, dist_fpc, rtol=1e-4, atol=1e-12)
    for name, expected in compute_uncertainties(logits).items():
        np.testing.assert_allclose(
            result.uncertainty[name], expected.astype(float), rtol=1e-5, atol=1e-17
        )

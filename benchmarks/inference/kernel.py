"""The row kernel against NumPy grouped by class, and on a GPU against plain torch."""

import numpy as np
import torch

import tipray
from benchmarks.support.synthetic_data import make_synthetic_logits
from benchmarks.support.timing import measure_min_seconds
from tipray.kernels import scan_logits
from tipray.kernels.devices import to_device

CLUSTER_COUNT = 5
ROW_COUNTS = {10: 2_000_000, 1000: 100_000}  # by class count


def get_class_tables(boxes, class_index):
    correct = slice(*boxes.correct_starts[class_index : class_index + 2])
    errors = slice(*boxes.error_starts[class_index : class_index + 2])
    return boxes.correct_bounds[correct], boxes.error_bounds[errors], boxes.centroids[errors]


def scan_with_numpy(logits, boxes):
    prediction = logits.argmax(1)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    gini = 1 - np.einsum("ij,ij->i", odds, odds) / odds.sum(1) ** 2
    memberships = np.zeros((2, len(logits)), bool)
    dist_fpc = np.full(len(logits), np.inf, np.float32)
    order = np.argsort(prediction, kind="stable")
    for class_index, indices in enumerate(np.split(order, np.cumsum(np.bincount(prediction))[:-1])):
        points = logits[indices]
        *all_bounds, centroids = get_class_tables(boxes, class_index)
        for membership, bounds in zip(memberships, all_bounds, strict=True):
            is_within = (points[:, None] >= bounds[:, 0]) & (points[:, None] <= bounds[:, 1])
            membership[indices] = is_within.all(2).any(1)
        if len(centroids):
            products = points @ centroids.T
            squares = np.einsum("ij,ij->i", points, points)[:, None], (centroids**2).sum(1)
            distance = np.sqrt(np.maximum(squares[0] + squares[1] - 2 * products, 0))
            angle = np.arccos(np.clip(products / np.sqrt(squares[0] * squares[1]), -1, 1))
            dist_fpc[indices] = (distance * angle).min(1)
    return prediction, gini, memberships, dist_fpc


def rank_with_numpy(logits, boxes):
    _, gini, (in_correct_box, in_error_box), dist_fpc = scan_with_numpy(logits, boxes)
    return np.lexsort((-gini, dist_fpc, in_correct_box.astype(np.int8) - in_error_box))


def scan_with_torch(logits, tables, batch_size):
    """Gather each row's `tables`, which ``pad_tables`` made one size for every class."""
    correct_bounds, error_bounds, all_centroids = tables
    results = []
    for batch in logits.split(batch_size):
        prediction = batch.argmax(1)
        gini = 1 - batch.softmax(1).square().sum(1)
        points = batch[:, None]
        memberships = [
            ((points >= bounds[:, :, 0]) & (points <= bounds[:, :, 1])).all(2).any(1)
            for bounds in (correct_bounds[prediction], error_bounds[prediction])
        ]
        centroids = all_centroids[prediction]
        angle = torch.cosine_similarity(points, centroids, dim=2).clamp(-1, 1).arccos()
        dist_fpc = ((points - centroids).norm(dim=2) * angle).nan_to_num(torch.inf).amin(1)
        results.append((prediction, gini, *memberships, dist_fpc))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def pad_tables(boxes, class_count, device):
    def pad(array):
        padding = [(0, CLUSTER_COUNT - len(array))] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, padding, constant_values=np.nan)

    tables = zip(*(get_class_tables(boxes, index) for index in range(class_count)), strict=True)
    return [torch.tensor(np.stack(list(map(pad, table))), device=device) for table in tables]


def compare_on_gpu(logits, boxes):
    def measure_seconds(function):
        return measure_min_seconds(lambda: (function(), torch.cuda.synchronize()))

    tensor = torch.tensor(logits, device="cuda").repeat(10, 1)
    tables, batch_size = pad_tables(boxes, logits.shape[1], "cuda"), (1 << 26) // logits.shape[1]
    torch_seconds = measure_seconds(
        lambda: [result.cpu() for result in scan_with_torch(tensor, tables, batch_size)]
    )
    kernel_seconds = measure_seconds(lambda: scan_logits(to_device(tensor), boxes))
    print(
        f"  {torch.cuda.get_device_name()}, with results on the host: "
        f"{len(tensor) / kernel_seconds:,.0f} rows/s, {torch_seconds / kernel_seconds:.1f}x torch"
    )


def compare_at_size(class_count, row_count):
    train, labels = make_synthetic_logits(100 * class_count + 10_000, class_count)
    cluster_counts = {"correct_clusters": CLUSTER_COUNT, "error_clusters": CLUSTER_COUNT}
    monitor = tipray.fit(tipray.Outputs(train, labels=labels), **cluster_counts)
    logits, boxes = make_synthetic_logits(row_count, class_count, seed=1)[0], monitor.boxes
    scan, by_numpy = scan_logits(logits[:5000], boxes), scan_with_numpy(logits[:5000], boxes)
    tables = pad_tables(boxes, class_count, "cpu")
    by_torch = scan_with_torch(torch.tensor(logits[:5000]), tables, 1000)
    for in_error_box, dist_fpc in ((by_numpy[2][1], by_numpy[3]), (by_torch[3], by_torch[4])):
        np.testing.assert_array_equal(scan.in_error_box, in_error_box)
        np.testing.assert_allclose(scan.dist_fpc, dist_fpc, rtol=1e-2)

    pairs = {
        "kernel": (lambda: scan_logits(logits, boxes), lambda: scan_with_numpy(logits, boxes)),
        "score(...).ranking()": (
            lambda: tipray.score(tipray.Outputs(logits), monitor, method="deepfpc").ranking(),
            lambda: rank_with_numpy(logits, boxes),
        ),
    }
    print(f"{row_count:,} rows of {class_count:,} classes")
    for name, pair in pairs.items():
        seconds, numpy_seconds = map(measure_min_seconds, pair)
        print(f"  {name}: {row_count / seconds:,.0f} rows/s, {numpy_seconds / seconds:.1f}x NumPy")
    if torch.cuda.is_available():
        compare_on_gpu(logits, boxes)


def compare_kernels() -> None:
    """Print the rate for the prediction, Gini, box memberships and DistFPC at P = S = 5."""
    for class_count, row_count in ROW_COUNTS.items():
        compare_at_size(class_count, row_count)

"""The computation for one row of logits, written once for the CPU and the GPU.

``lanes`` handles several columns at a time: a 16-wide vector under numba (``cpu_lanes``), the
threads that share a row under CuPy (``gpu``). A value from ``lanes.load`` holds one column per
lane; ``lanes.reduce_sum``, ``reduce_max`` and ``reduce_any`` reduce it to one number that all
lanes see.

Only the subset of Python that both compilers take is allowed here: no docstrings, keyword
arguments or chained comparisons, and one type per variable. Tables are flat, indexed by offset.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from numpy import float32, float64, int64

Array = Any
# `bind_backend` supplies these two.
lanes: Any = None
is_narrow = False

IN_CORRECT_BOX = 1
IN_ERROR_BOX = 2
USE_DISTANCE = 1
USE_ANGLE = 2

ZERO = float32(0)
ONE = float32(1)
LOWEST = float32(-3.4028235e38)
INFINITY = float32("inf")
# exp(-40) is negligible beside 1, and its square is still a normal float32.
MIN_LOGIT_GAP = float32(-40)
# If a smaller fraction of a squared distance is orthogonal to the centroid, float32 cancels.
MIN_ORTHOGONAL_FRACTION = float32(1 / 64)
MIN_SQUARED_DISTANCE = float32(1e-30)


def find_top_two(
    logits: Array, row_offset: int, width: int, padded_width: int
) -> tuple[Any, Any, Any]:
    # The column of the first maximum, or -1 if any value is not finite; then the top two values.
    best = lanes.fill(LOWEST)
    runner_up = lanes.fill(LOWEST)
    best_column = lanes.get_column_indices(0)
    zero_if_finite = lanes.fill(ZERO)
    for start in range(0, padded_width, lanes.LANE_COUNT):
        value = lanes.load(logits, row_offset, start, width, LOWEST)
        zero_if_finite = zero_if_finite + value * ZERO
        is_best = value > best
        runner_up = lanes.where(is_best, best, lanes.maximum(value, runner_up))
        best_column = lanes.where(is_best, lanes.get_column_indices(start), best_column)
        best = lanes.where(is_best, value, best)
    top = lanes.reduce_max(best)
    column = -lanes.reduce_max(lanes.where(best == top, ZERO - best_column, LOWEST))
    second = lanes.reduce_max(lanes.where(best_column == column, runner_up, best))
    if lanes.reduce_any(zero_if_finite != ZERO):
        column = float32(-1)
    return column, top, second


def store_uncertainty(
    logits: Array,
    index: int,
    width: int,
    padded_width: int,
    column: Any,
    top: Any,
    second: Any,
    uncertainty: Array,
) -> None:
    # Sums exclude the top class and are relative to the second, so no confident row rounds to 0.
    odds = lanes.fill(ZERO)
    squares = lanes.fill(ZERO)
    entropy_terms = lanes.fill(ZERO)
    for start in range(0, padded_width, lanes.LANE_COUNT):
        value = lanes.load(logits, index * width, start, width, LOWEST)
        gap = lanes.maximum(value - second, MIN_LOGIT_GAP)
        gap = lanes.where(lanes.get_column_indices(start) == column, MIN_LOGIT_GAP, gap)
        weight = lanes.exp_nonpositive(gap)
        odds = odds + weight
        squares = squares + weight * weight
        entropy_terms = entropy_terms - weight * gap
    margin = float64(top) - float64(second)
    scale = lanes.exp(-margin)
    rest_odds = scale * lanes.reduce_sum(odds)
    rest_squares = scale * scale * lanes.reduce_sum(squares)
    top_probability = 1 / (1 + rest_odds)
    if lanes.is_first_lane():
        uncertainty[0, index] = (
            (rest_odds * (2 + rest_odds) - rest_squares) * top_probability * top_probability
        )
    if len(uncertainty) > 1:
        rest_entropy = scale * lanes.reduce_sum(entropy_terms) + rest_odds * margin
        if lanes.is_first_lane():
            uncertainty[1, index] = rest_odds * top_probability
            uncertainty[2, index] = (rest_odds + scale) * top_probability
            uncertainty[3, index] = lanes.log1p(rest_odds) + rest_entropy * top_probability


def is_in_any_box(
    logits: Array,
    row_offset: int,
    width: int,
    padded_width: int,
    bounds: Array,
    first_box: int,
    last_box: int,
) -> bool:
    is_in_any = False
    for box in range(first_box, last_box):
        lower = 2 * box * width
        is_inside = True
        for start in range(0, padded_width, lanes.LANE_COUNT):
            value = lanes.load(logits, row_offset, start, width, ZERO)
            is_below = value < lanes.load(bounds, lower, start, width, ZERO)
            is_above = value > lanes.load(bounds, lower + width, start, width, ZERO)
            is_inside = not lanes.reduce_any(is_below | is_above)
            # Testing for the last step first keeps a narrow row free of unpredictable branches.
            if start + lanes.LANE_COUNT >= padded_width:
                break
            if not is_inside:
                break
        is_in_any = is_in_any | is_inside
    return is_in_any


def compute_exact_distance_and_angle(
    logits: Array, row_offset: int, width: int, centroids: Array, centroid: int
) -> tuple[Any, Any]:
    # In float64, by Kahan's formula. The angle to or from a zero vector is a right angle.
    row_square = float64(0)
    centroid_square = float64(0)
    square = float64(0)
    for column in range(width):
        value = float64(logits[row_offset + column])
        center = float64(centroids[centroid + column])
        row_square += value * value
        centroid_square += center * center
        square += (value - center) * (value - center)
    row_norm = lanes.sqrt(row_square)
    centroid_norm = lanes.sqrt(centroid_square)
    difference_square = float64(1)
    sum_square = float64(1)
    if row_norm * centroid_norm > 0:
        difference_square = float64(0)
        sum_square = float64(0)
        for column in range(width):
            value = logits[row_offset + column] * centroid_norm
            center = centroids[centroid + column] * row_norm
            difference_square += (value - center) * (value - center)
            sum_square += (value + center) * (value + center)
    angle = 2 * lanes.arctan2(lanes.sqrt(difference_square), lanes.sqrt(sum_square))
    return float32(lanes.sqrt(square)), float32(angle)


def compute_dist_fpc(
    logits: Array,
    row_offset: int,
    width: int,
    padded_width: int,
    centroids: Array,
    norms: Array,
    first_box: int,
    last_box: int,
    terms: int,
) -> Any:
    # The offset from a centroid splits into a parallel and an orthogonal part. These give the
    # angle without arccos, which loses small angles. Each lane finishes one centroid.
    nearest = INFINITY
    for group in range(first_box, last_box, lanes.LANE_COUNT):
        square = lanes.fill(ONE)
        product = lanes.fill(ZERO)
        size = min(last_box - group, lanes.LANE_COUNT)
        for slot in range(size):
            squares = lanes.fill(ZERO)
            products = lanes.fill(ZERO)
            for start in range(0, padded_width, lanes.LANE_COUNT):
                center = lanes.load(centroids, (group + slot) * width, start, width, ZERO)
                offset = lanes.load(logits, row_offset, start, width, ZERO) - center
                squares = squares + offset * offset
                products = products + offset * center
            in_slot = lanes.get_column_indices(0) == float32(slot)
            square = lanes.where(in_slot, lanes.reduce_sum(squares), square)
            product = lanes.where(in_slot, lanes.reduce_sum(products), product)
        norm = lanes.load(norms, group, 0, size, ONE)
        parallel = product / norm
        orthogonal_square = square - parallel * parallel
        distance = lanes.vector_sqrt(square)
        angle = lanes.vector_arctan2(lanes.vector_sqrt(orthogonal_square), norm + parallel)
        is_precise = orthogonal_square > square * MIN_ORTHOGONAL_FRACTION + MIN_SQUARED_DISTANCE
        is_imprecise = lanes.where(is_precise, ZERO, ONE)
        if lanes.reduce_any(is_imprecise != ZERO):
            for slot in range(size):
                in_slot = lanes.get_column_indices(0) == float32(slot)
                if lanes.reduce_any(lanes.where(in_slot, is_imprecise, ZERO) != ZERO):
                    centroid = (group + slot) * width
                    exact_distance, exact_angle = compute_exact_distance_and_angle(
                        logits, row_offset, width, centroids, centroid
                    )
                    distance = lanes.where(in_slot, exact_distance, distance)
                    angle = lanes.where(in_slot, exact_angle, angle)
        if terms & USE_DISTANCE == 0:
            distance = lanes.fill(ONE)
        if terms & USE_ANGLE == 0:
            angle = lanes.fill(ONE)
        negated = lanes.where(
            lanes.get_column_indices(0) < float32(size), ZERO - distance * angle, -INFINITY
        )
        nearest = min(nearest, ZERO - lanes.reduce_max(negated))
    return nearest


def scan_rows(
    first_row: int,
    last_row: int,
    order: Array,
    logits: Array,
    width: int,
    correct_starts: Array,
    correct_bounds: Array,
    error_starts: Array,
    error_bounds: Array,
    centroids: Array,
    norms: Array,
    terms: int,
    prediction: Array,
    uncertainty: Array,
    membership: Array,
    dist_fpc: Array,
) -> None:
    padded_width = width
    if is_narrow:
        padded_width = lanes.LANE_COUNT
    for position in range(first_row + lanes.get_row_offset(), last_row, lanes.get_row_step()):
        index = order[position] if len(order) > 0 else position
        row_offset = index * width
        column, top, second = find_top_two(logits, row_offset, width, padded_width)
        predicted = int64(column)
        if lanes.is_first_lane():
            prediction[index] = predicted
        if predicted < 0:
            continue
        store_uncertainty(logits, index, width, padded_width, column, top, second, uncertainty)
        if len(membership) == 0:
            continue
        first_box = correct_starts[predicted]
        last_box = correct_starts[predicted + 1]
        in_correct = is_in_any_box(
            logits, row_offset, width, padded_width, correct_bounds, first_box, last_box
        )
        first_box = error_starts[predicted]
        last_box = error_starts[predicted + 1]
        in_error = is_in_any_box(
            logits, row_offset, width, padded_width, error_bounds, first_box, last_box
        )
        if lanes.is_first_lane():
            membership[index] = IN_CORRECT_BOX * in_correct + IN_ERROR_BOX * in_error
        if terms != 0:
            nearest = compute_dist_fpc(
                logits,
                row_offset,
                width,
                padded_width,
                centroids,
                norms,
                first_box,
                last_box,
                terms,
            )
            if lanes.is_first_lane():
                dist_fpc[index] = nearest


def bind_backend(
    backend: Any, compile_helper: Callable[[Any], Any], is_narrow: bool = False
) -> FunctionType:
    """Return ``scan_rows``, not yet compiled, with `backend` as ``lanes`` and compiled helpers.

    With `is_narrow`, the kernel takes only rows that fit the lanes, and has no loops over columns.
    Copies with their own globals are used, because numba cannot cache a closure over helpers.
    """
    scope = {**globals(), "lanes": backend, "is_narrow": is_narrow}
    helpers = (
        find_top_two,
        store_uncertainty,
        is_in_any_box,
        compute_exact_distance_and_angle,
        compute_dist_fpc,
    )
    for helper in helpers:
        scope[helper.__name__] = compile_helper(FunctionType(helper.__code__, scope))
    return FunctionType(scan_rows.__code__, scope)

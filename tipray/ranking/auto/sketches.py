"""Short random projections of the features, from which a whole pool's near-duplicates are found."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tipray.data.batch import FEATURES, Batch
from tipray.kernels.devices import to_host
from tipray.kernels.linear_algebra import apply_affine, compute_squared_distances
from tipray.kernels.products import as_contiguous_float32
from tipray.ranking.auto.projection import apply_projection, fit_projection
from tipray.ranking.auto.row_transforms import compute_signed_sqrt
from tipray.ranking.auto.shift_statistics import AffineTransform
from tipray.ranking.auto.stacked_classifier import Blocks, StackedClassifier
from tipray.ranking.duplicates import SKETCH_LENGTH, SKETCH_RADIUS
from tipray.store.monitor import Arrays

MAX_SPACING_ROWS, MIN_SPACING_ROWS = 2048, 100
# The spacing is this quantile of the validation rows' distances to their nearest neighbor.
SPACING_QUANTILE, RADIUS_FRACTION = 0.25, 0.5
MIN_RELATIVE_SPACING = 0.3  # features with closer neighbors cannot identify an input


def fit_sketch_scale(blocks: Blocks) -> Arrays:
    """Return the factor that maps the near-duplicate radius to `SKETCH_RADIUS`, if there is one."""
    if FEATURES not in blocks.classifier.parameters or len(blocks.batch) < MIN_SPACING_ROWS:
        return {}
    block = blocks[FEATURES][:MAX_SPACING_ROWS]
    spacing = _measure_spacing(block)
    if (relative_spacing := min(spacing / block.shape[1] ** 0.5, 1)) < MIN_RELATIVE_SPACING:
        return {}
    # A low relative spacing means few intrinsic dimensions, and so more neighbors by chance.
    radius = RADIUS_FRACTION * relative_spacing * spacing * _estimate_contraction(blocks.batch)
    return {"sketch_scale": np.array([SKETCH_RADIUS / radius])} if radius > 0 else {}


def _measure_spacing(block: np.ndarray) -> float:
    distances = compute_squared_distances(block, block)
    np.fill_diagonal(distances, np.inf)
    return float(np.sqrt(max(np.quantile(distances.min(1), SPACING_QUANTILE), 0)))


def _estimate_contraction(validation: Batch) -> float:
    """Return the spacing of new rows in a projection, relative to the rows it was fitted on.

    Principal components of few rows spread those rows out, and leave a pool's near the origin.
    """
    roots = compute_signed_sqrt(validation.evidence[FEATURES][: 2 * MAX_SPACING_ROWS])
    halves = roots[::2], roots[1::2]
    projection = fit_projection(halves[0], validation.logits.shape[1])
    fitted, held_out = (_measure_spacing(apply_projection(projection, half)) for half in halves)
    return held_out / fitted if held_out < fitted else 1


@dataclass(frozen=True)
class Sketcher:
    """Maps square-rooted features to `SKETCH_LENGTH` bytes, roughly preserving distances."""

    axes: np.ndarray
    offsets: np.ndarray

    @classmethod
    def create(
        cls, classifier: StackedClassifier, transform: AffineTransform | None
    ) -> Sketcher | None:
        """Return None without usable features. `transform` undoes the pool's covariate shift."""
        if "sketch_scale" not in classifier.arrays:
            return None
        axes, offsets = (classifier.parameters[FEATURES][name] for name in ("axes", "offsets"))
        if transform is not None:
            axes, offsets = transform.scale * axes, transform(offsets)
        directions = np.random.default_rng(0).standard_normal((SKETCH_LENGTH, len(axes)))
        directions *= classifier["sketch_scale"] / SKETCH_LENGTH**0.5
        return cls(*(as_contiguous_float32(directions @ array) for array in (axes, offsets)))

    def compute_sketches(self, batch: Batch) -> np.ndarray:
        """Return int8 of shape (rows, `SKETCH_LENGTH`), on the host."""
        roots = compute_signed_sqrt(batch.evidence[FEATURES])
        values = apply_affine(roots, self.axes, self.offsets)
        return to_host(np.rint(values.clip(-127, 127)).astype(np.int8))


def to_sketch_column(sketches: np.ndarray) -> pa.Array:
    """Return `sketches` as fixed-size binary values, without a copy."""
    buffers = [None, pa.py_buffer(sketches)]
    return pa.Array.from_buffers(pa.binary(SKETCH_LENGTH), len(sketches), buffers)

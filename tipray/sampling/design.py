"""The allocation of a sample's labels.

Rows are grouped into blocks, by rank or by their variance, and consecutive blocks into bands.
A band's sampling rate follows Neyman's allocation, above a minimum. Within a band the rows are
ordered by predicted class and cut into segments, and one row is drawn from each.

A design needs only counts, so the ranking is read twice and never held in memory.
"""

from dataclasses import dataclass

import numpy as np

from tipray.sampling.confidence_interval import StratifiedSample

MIN_RELATIVE_RATES = (0.4, 0.85)  # where errors are common, and where they are rare
MIN_VARIANCE = 1e-12
MIN_BAND_COUNT = 5  # where the budget gives each four labels
BLOCK_COUNT = 512
CLASS_GROUP_COUNT = 128


def compute_rank_blocks(rank_indices: np.ndarray, ranked_count: int) -> np.ndarray:
    """Return block indices that cut the ranking into equal parts."""
    return rank_indices * BLOCK_COUNT // ranked_count


def compute_variance_blocks(variance: np.ndarray) -> np.ndarray:
    """Return block indices that are linear in the logarithm of `variance`, which is at most 1."""
    position = np.log(np.clip(variance, MIN_VARIANCE, 1)) / np.log(MIN_VARIANCE)
    return (position * (BLOCK_COUNT - 1)).astype(np.int64)


class PopulationCounts:
    """The eligible rows, counted by block and by predicted class.

    `min_relative_rate` is the lowest sampling rate as a fraction of the average. By default it
    depends on the expected number of errors in the sample.
    """

    def __init__(self, min_relative_rate: float | None = None) -> None:
        self.min_relative_rate = min_relative_rate
        self.eligible_counts = np.zeros((BLOCK_COUNT, CLASS_GROUP_COUNT), np.int64)
        self.pending_counts = np.zeros(BLOCK_COUNT)
        self.variance_sums = np.zeros(BLOCK_COUNT)
        self.expected_error_count = 0.0

    def add_eligible_rows(
        self,
        blocks: np.ndarray,
        predictions: np.ndarray,
        error_probability: np.ndarray | None = None,
        variance: np.ndarray | None = None,
    ) -> None:
        """Count rows. Without `error_probability` or `variance`, all blocks get one rate."""
        cells = blocks * CLASS_GROUP_COUNT + predictions % CLASS_GROUP_COUNT
        np.add.at(self.eligible_counts.reshape(-1), cells, 1)
        if error_probability is not None:
            variance = error_probability * (1 - error_probability)
            self.expected_error_count += float(error_probability.sum())
        weights = None if variance is None else np.maximum(variance, MIN_VARIANCE)
        self.variance_sums += np.bincount(blocks, weights, BLOCK_COUNT)

    def add_pending_rows(self, blocks: np.ndarray) -> None:
        """Count rows of an earlier, unlabelled draw. They are not drawn, but enter the weights."""
        self.pending_counts += np.bincount(blocks, minlength=BLOCK_COUNT)

    def compute_sampling_rates(self, budget: int) -> np.ndarray:
        """Return each block's inclusion probability."""
        sizes = self.eligible_counts.sum(1)
        deviations = np.sqrt(
            np.divide(self.variance_sums, sizes, out=np.ones(BLOCK_COUNT), where=sizes > 0)
        )
        # With few errors in the sample, the lowest rate determines the interval's width.
        error_rate = self.expected_error_count / sizes.sum()
        error_deviation = np.sqrt(max(budget * error_rate * (1 - error_rate), 1))
        relative_rate = self.min_relative_rate or np.clip(
            1.3 / error_deviation, *MIN_RELATIVE_RATES
        )
        min_rate = relative_rate * budget / sizes.sum()
        # The total is piecewise linear in the scale, with a knot wherever a rate meets a limit.
        scales = np.unique(np.append(min_rate / deviations, 1 / deviations))
        order = np.argsort(deviations)
        counts, sums = (np.append(0, np.cumsum(row[order])) for row in (sizes, sizes * deviations))
        low, high = np.searchsorted(deviations[order], [min_rate / scales, 1 / scales])
        totals = (
            min_rate * counts[low] + scales * (sums[high] - sums[low]) + counts[-1] - counts[high]
        )
        return np.clip(np.interp(budget, totals, scales) * deviations, min_rate, 1)

    def forecast_variance_and_step(self, budget: int) -> tuple[float, float]:
        """Return an interval's `variance` and `step` times `budget`, for calibrated scores."""
        sizes = self.eligible_counts.sum(1)
        relative_rates = self.compute_sampling_rates(budget) * sizes.sum() / budget
        variance = (self.variance_sums / relative_rates).sum() / sizes.sum()
        return float(variance), float(1 / relative_rates[sizes > 0].min())


@dataclass
class SamplingDesign:
    """A drawn sample, as positions in the order by band, class and rank.

    `find_sampled_rows` converts them to rows.
    """

    block_to_band: np.ndarray
    next_position: np.ndarray
    positions: np.ndarray
    sample: StratifiedSample

    @classmethod
    def draw(
        cls,
        population: PopulationCounts,
        budget: int,
        rng: np.random.Generator,
        *,
        stratified: bool = True,
        labels_per_band: int = 20,
        max_band_count: int = 16,
    ) -> SamplingDesign:
        """Draw `budget` rows, which is at most the number of eligible rows."""
        band_count = max(budget // labels_per_band, min(budget // 4, MIN_BAND_COUNT), 1)
        band_count = min(band_count, max_band_count) if stratified else 1
        block_sizes = population.eligible_counts.sum(1)
        cumulative_labels = np.floor(
            np.cumsum(population.compute_sampling_rates(budget) * block_sizes) + 1e-3
        )
        ends = np.searchsorted(cumulative_labels, np.arange(1, band_count) * budget / band_count)
        ends = np.append(np.unique(ends[cumulative_labels[ends] < budget]), BLOCK_COUNT - 1)
        starts = np.append(0, ends[:-1] + 1)
        cells = np.add.reduceat(population.eligible_counts, starts)
        pending_counts = np.add.reduceat(population.pending_counts, starts)
        band_labels = np.diff(cumulative_labels[ends], prepend=0).astype(np.int64)

        sizes = cells.sum(1)
        band = np.repeat(np.arange(len(sizes)), band_labels)
        if stratified:
            positions, stratum, weight = _sample_one_per_segment(sizes, band_labels, band, rng)
        else:
            positions = rng.choice(sizes[0], budget, replace=False)
            stratum, weight = band, np.full(budget, sizes[0] / budget)
        return cls(
            np.searchsorted(ends, np.arange(BLOCK_COUNT)),
            np.cumsum(cells) - cells.reshape(-1),
            positions,
            StratifiedSample.from_weights(stratum, weight * (1 + pending_counts / sizes)[band]),
        )

    def find_sampled_rows(
        self, blocks: np.ndarray, predictions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the drawn rows among these, and their indices in `sample`.

        Pass every eligible row once, in rank order.
        """
        bands = self.block_to_band[blocks]
        cells = (bands * CLASS_GROUP_COUNT + predictions % CLASS_GROUP_COUNT).astype(np.uint16)
        counts = np.bincount(cells, minlength=len(self.next_position))
        cell = np.searchsorted(self.next_position, self.positions, side="right") - 1
        offset = self.positions - self.next_position[cell]
        drawn = np.flatnonzero((cell >= 0) & (offset < counts[cell]))
        self.next_position = self.next_position + counts
        first = np.cumsum(counts) - counts
        return np.argsort(cells, kind="stable")[first[cell[drawn]] + offset[drawn]], drawn


def _sample_one_per_segment(
    sizes: np.ndarray, label_counts: np.ndarray, band: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut each band into one segment a label, and return positions, strata and weights.

    One label gives no variance estimate, so adjacent segments are collapsed into one stratum,
    which overstates the variance.
    """
    segment_index = np.arange(len(band)) - (np.cumsum(label_counts) - label_counts)[band]
    starts = (np.cumsum(sizes) - sizes)[band] + segment_index * sizes[band] // label_counts[band]
    lengths = np.diff(starts, append=sizes.sum())
    pair_counts = np.maximum(label_counts // 2, 1)
    stratum = (np.cumsum(pair_counts) - pair_counts)[band] + np.minimum(
        segment_index // 2, pair_counts[band] - 1
    )
    return starts + rng.integers(lengths), stratum, lengths.astype(np.float64)

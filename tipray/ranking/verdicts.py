"""The verdict that DeepFPC and DeepAbstraction give an input from its predicted class's boxes."""

import numpy as np
import pyarrow as pa

from tipray.kernels import ScanResult

VERDICTS = ("accept", "uncertain", "reject")
# By the kernel's membership: in no box, in a correct box only, in an error box only, in both.
_LEVELS = {
    "uncertain": np.array([1, 0, 2, 1], np.int8),
    "reject": np.array([2, 0, 2, 1], np.int8),
}


def compute_verdict_levels(scan: ScanResult, outside: str) -> np.ndarray:
    """Return indices into `VERDICTS`. `outside` is the verdict of a row that is in no box."""
    return _LEVELS[outside].take(scan.membership)


def create_verdict_column(levels: np.ndarray) -> pa.Array:
    return pa.DictionaryArray.from_arrays(levels, pa.array(VERDICTS), safe=False)

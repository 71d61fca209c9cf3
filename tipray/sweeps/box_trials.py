"""Trials of P and S, or of tau, evaluated by ATPF.

P determines only the boxes of correct predictions, and S only those of errors. One fit and one
scan of the selection rows therefore serve a value of each, so an 8 x 8 grid needs 8 of them. A
trial only combines two scans and sorts the rows.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tipray.core.fingerprint import compute_fingerprint
from tipray.core.options import BoxOptions
from tipray.filesystem.location import Location
from tipray.kernels import BoxTables, ScanResult
from tipray.kernels.row import IN_CORRECT_BOX, IN_ERROR_BOX
from tipray.pipeline.clustering import BoxFitter
from tipray.ranking import deepabstraction, deepfpc
from tipray.ranking.method import Scorer
from tipray.store.manifest import read_arrays, write_arrays
from tipray.sweeps.held_out import EvaluationSplit
from tipray.sweeps.options import TrialParameters

CLUSTER_OPTIONS = ("correct_clusters", "error_clusters")
BOX_SCORERS: dict[str, Callable[[BoxTables, str], Scorer]] = {
    "deepfpc": deepfpc.DeepFPC,
    "deepabstraction": deepabstraction.DeepAbstraction,
}
_SCORE_FUNCTIONS = {"deepfpc": deepfpc.score_scan, "deepabstraction": deepabstraction.score_scan}

# By option name and value: a scan of each selection split, against boxes fitted with that value.
type ScansByValue = dict[tuple[str, Any], list[ScanResult]]


@dataclass(frozen=True)
class BoxObjective:
    """The negated mean ATPF of `method` on `selection_splits`."""

    method: str
    outside: str
    scans: ScansByValue
    selection_splits: Sequence[EvaluationSplit]

    def compute_loss(self, parameters: TrialParameters) -> float:
        names = ("tau", "tau") if "tau" in parameters else CLUSTER_OPTIONS
        correct_scans, error_scans = (self.scans[name, parameters[name]] for name in names)
        atpfs = []
        for split, correct, errors in zip(
            self.selection_splits, correct_scans, error_scans, strict=True
        ):
            membership = correct.membership & IN_CORRECT_BOX | errors.membership & IN_ERROR_BOX
            scan = replace(errors, membership=membership)
            atpfs.append(split.compute_atpf(_SCORE_FUNCTIONS[self.method](scan, self.outside)))
        return -float(np.mean(atpfs))


def scan_each_value(
    fitter: BoxFitter,
    candidates: Sequence[TrialParameters],
    base_options: BoxOptions,
    splits: Sequence[EvaluationSplit],
    cache_directory: Location,
) -> ScansByValue:
    """Fit boxes for each option value in `candidates`, and scan `splits` against them.

    Only the scans are kept, in memory and in `cache_directory`: with 1,000 classes the boxes of
    one fit can take hundreds of megabytes.
    """
    values = {name: sorted({candidate[name] for candidate in candidates}) for name in candidates[0]}
    plain_scans = [split.batch.scan() for split in splits]
    scans: ScansByValue = {}
    for fit_values in itertools.zip_longest(*values.values(), fillvalue=1):
        changes = dict(zip(values, fit_values, strict=True))
        options = replace(base_options, **changes)
        file = cache_directory / f"scans-{compute_fingerprint(asdict(options))}.safetensors"
        if file.is_file():
            arrays = read_arrays(file)
        else:
            write_arrays(file, arrays := _fit_and_scan(fitter, options, splits))
        fit_scans = [
            replace(scan, membership=arrays[f"membership-{i}"], dist_fpc=arrays[f"dist_fpc-{i}"])
            for i, scan in enumerate(plain_scans)
        ]
        scans |= dict.fromkeys(changes.items(), fit_scans)
    return scans


def _fit_and_scan(
    fitter: BoxFitter, options: BoxOptions, splits: Sequence[EvaluationSplit]
) -> dict[str, np.ndarray]:
    boxes = fitter.fit(options)
    arrays: dict[str, np.ndarray] = {}
    for index, split in enumerate(splits):
        scan = split.batch.scan(boxes)
        arrays |= {f"membership-{index}": scan.membership, f"dist_fpc-{index}": scan.dist_fpc}
    return arrays

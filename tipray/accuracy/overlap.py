"""The rows of a run that a model was trained on, which overstate its accuracy on new inputs."""

from collections.abc import Iterable

import numpy as np

from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.data.content_hash import HASH_OF_INPUTS, find_overlap
from tipray.runs.stored_run import StoredRun

logger = get_logger(__name__)


def has_input_hashes(run: StoredRun) -> bool:
    """Return whether the ``content_hash`` of `run` is comparable with that of other runs."""
    return "content_hash" in run.columns and run.facts.origin.hash_source == HASH_OF_INPUTS


def find_retrained_rows(run: StoredRun, model_runs: Iterable[StoredRun]) -> np.ndarray:
    """Return a mask over the ranks of `run`: the rows that `retrain` gave a model of these runs."""
    hashes = [value for item in model_runs for value in item.facts.origin.training_hashes]
    if not hashes or not has_input_hashes(run):
        return np.zeros(run.facts.ranked, bool)
    return np.isin(_read_content_hashes(run), np.array(hashes, np.uint64))


def find_training_rows(run: StoredRun, model_runs: Iterable[StoredRun]) -> np.ndarray:
    """Return `find_retrained_rows`, and the rows in the training split of the run's monitor."""
    mask = find_retrained_rows(run, model_runs)
    if "content_hash" not in run.columns:
        return mask
    try:
        monitor = run.monitor
    except TiprayError as error:  # old runs stay comparable after their monitor is replaced
        logger.warning(f"Not checking {run.location} for the monitor's training rows: {error}")
        return mask
    if monitor and len(train_hashes := monitor.get_content_hashes("train")):
        mask |= find_overlap(_read_content_hashes(run), train_hashes, run.facts.origin.hash_source)
    return mask


def _read_content_hashes(run: StoredRun) -> np.ndarray:
    return run.ranking(columns=["content_hash"])["content_hash"].to_numpy()

"""`infer`: from inputs to saved outputs."""

from collections.abc import Mapping
from typing import Any

from tipray.core.errors import TiprayError
from tipray.core.options import Compute, Evidence
from tipray.data.pool import Pool
from tipray.filesystem.location import PathLike
from tipray.models.model import ModelLike
from tipray.pipeline.infer import Inference
from tipray.pipeline.update import infer_or_update
from tipray.pipeline.workspace import Workspace
from tipray.readers.class_files import resolve_spec_classes
from tipray.readers.input_pool import InputPool
from tipray.store import outputs as stored


def infer(
    data: Any,
    model: ModelLike,
    *,
    out: PathLike,
    overwrite: bool = False,
    update: bool = False,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    evidence: Evidence | None = None,
    compute: Compute | None = None,
) -> Pool:
    """Run a model once, and save the outputs that `fit` and `score` need.

    Parameters
    ----------
    data, model, columns, limit, evidence, compute
        See `score`.
    out
        The output directory. Repeating an interrupted call resumes it.
    overwrite
        Replace finished outputs in `out`.
    update
        Replace finished outputs in `out`, inferring only new and changed inputs.

    Returns
    -------
    Pool
        The saved outputs, which `fit` and `score` accept as data.
    """
    model = resolve_spec_classes(model, columns)
    with Workspace(out, stored.MANIFEST_KIND, overwrite, compute, update=update) as workspace:
        pool = workspace.open_data(data, model, columns=columns, limit=limit)
        if not isinstance(pool, InputPool):
            raise TiprayError(f"{pool.name} already holds outputs: pass it to `score` or `fit`")
        inference = Inference(model, evidence or Evidence(), workspace.executor, pool)
        workspace.lock_output_directory()
        directory = workspace.get_writable_directory()
        return infer_or_update(workspace, inference, pool, directory).commit()

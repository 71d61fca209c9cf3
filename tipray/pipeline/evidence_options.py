"""The evidence that `fit` and `score` infer, given what the caller requested."""

from dataclasses import replace

from tipray.core.errors import TiprayError
from tipray.core.options import Evidence
from tipray.data.batch import VIEWS
from tipray.ranking.method import Scorer
from tipray.store.monitor import Monitor

DEFAULT_BUDGET = 0.1


def resolve_split_evidence(requested: Evidence, split: str) -> Evidence:
    """Return the evidence for a labelled `split`, which covers all of its rows or none.

    Only validation rows get the default mirrored view, because only they calibrate it.
    """
    if requested.budget == 0:
        return requested
    has_default_view = split == "validation" and not requested.names_costly_kind
    return replace(requested, budget=1 if has_default_view else None)


def resolve_pool_evidence(
    requested: Evidence | None,
    monitor: Monitor | None,
    scorer: Scorer,
    stored: Evidence | None,
    *,
    is_update: bool,
) -> Evidence:
    """Return the evidence for a pool. `stored` is that of the outputs that it replaces."""
    if is_update and requested is None and not (monitor and _has_run_model(monitor)):
        requested = stored
    evidence = _follow_monitor(requested, monitor) if monitor else requested or Evidence()
    # The stored outputs are reusable only under their own budget.
    can_reuse = stored is not None and replace(stored, budget=evidence.budget) == evidence
    if stored and can_reuse and (requested is None or requested.budget is None):
        is_superset = evidence.budget is None and not evidence.names_costly_kind
        if is_update or (is_superset and stored.budget == DEFAULT_BUDGET):
            return stored
    uses_views = VIEWS in scorer.evidence_names
    if evidence.budget is None and uses_views and not evidence.names_costly_kind:
        return replace(evidence, budget=DEFAULT_BUDGET)
    return evidence


def _follow_monitor(requested: Evidence | None, monitor: Monitor) -> Evidence:
    """Return the evidence of the monitor's labelled data, so that the pool's is comparable."""
    fitted, defaults = monitor.origin.evidence, vars(Evidence())
    changes = {
        name: value for name, value in vars(requested or fitted).items() if value != defaults[name]
    }
    for name, value in changes.items():
        if (
            name != "budget"
            and value
            and value != getattr(fitted, name)
            and _has_run_model(monitor)
        ):
            raise TiprayError(
                f"the monitor was fitted without `{name}={value!r}`: pass it to `fit` too"
            )
    return replace(fitted, **changes)


def _has_run_model(monitor: Monitor) -> bool:
    """Return whether tipray inferred the monitor's data. A function model has no weights hash."""
    return bool(monitor.origin.weights or monitor.origin.preprocessing)

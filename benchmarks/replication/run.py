"""Run both papers' protocols, and write the tables and plots of docs/replication.md."""

from typing import Annotated

import cyclopts

from benchmarks.replication import page, plots
from benchmarks.replication.experiments import run_experiments
from benchmarks.replication.results import Results
from benchmarks.replication.settings import Settings
from benchmarks.replication.subjects import ImageSubject, iter_subjects
from tipray.core.options import check_at_least

Flags = Annotated[Settings | None, cyclopts.Parameter(name="*", consume_multiple=True)]


def replicate(*, settings: Flags = None) -> None:
    """Run both papers' protocols. A repeated command resumes from the results in --work."""
    settings = settings or Settings()
    check_at_least(1, seeds=settings.seeds)
    results = Results()
    for subject in iter_subjects(settings):
        for table, pool, row, value in run_experiments(subject):
            results.add(table, subject.name, pool, row, value)
        is_first_model = isinstance(subject, ImageSubject) and subject.seed == 0
        if is_first_model and "ranking" in settings.experiments:
            plots.draw_extremes(subject, results)
    if "ranking" in settings.experiments:
        plots.draw_all(results, settings)
    print(f"Wrote {page.write_page(results, settings)}")

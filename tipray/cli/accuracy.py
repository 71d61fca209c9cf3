"""The commands that measure accuracy: estimate, threshold and compare."""

from typing import TYPE_CHECKING, Any

import tipray
from tipray.cli.common import JsonFlag, OverwriteFlag, print_json, print_next_command, print_table
from tipray.cli.labelling import print_labelling_instructions
from tipray.cli.messages import escape_control_characters, format_message, print_message

if TYPE_CHECKING:
    from tipray.accuracy.class_metrics import ClassMetricEstimator
    from tipray.accuracy.estimation import Estimator
    from tipray.accuracy.result import Estimate, MetricEstimate

EXIT_REQUIREMENT_NOT_MET = 3
PREDICTED_CLASS_COLUMNS = ("prediction", "class_name")
MAX_PRINTED_CONFUSIONS = 10
SUGGESTED_BUDGET = 1000


def estimate(
    run: str,
    /,
    *,
    method: str = "auto",
    by: str | None = None,
    class_metrics: bool = False,
    metric: str | None = None,
    require: float | None = None,
    width: float | None = None,
    as_json: JsonFlag = False,
) -> int:
    """Estimate the model's accuracy, precision, recall and F1 on a run's pool.

    Parameters
    ----------
    run
        A run directory, from score.
    method
        auto gives an interval once a sample is labelled, and a guess until then. The others are
        guess, mlp-ensemble, mp, mp*, entropy, temperature, doc, atc, cott, random, and all.
    by
        Also estimate for each value of this column: prediction, class_name or a manifest's.
    class_metrics
        Also show precision, recall and F1, by class and macro-averaged, and the confusions.
    metric
        Also show this metric, and apply --require to it: precision, recall or f1 for the macro
        average, or with a class, such as recall:fraud.
    require
        Exit with status 3 unless the lower bound, and each slice's, reaches this. Failed inputs
        count as errors.
    width
        Show how many more labels make the accuracy's interval this wide, such as 0.05.
    """
    from tipray.accuracy.class_metrics import ClassMetricEstimator
    from tipray.accuracy.estimation import Estimator
    from tipray.accuracy.metric import Metric

    if require is not None and not 0 <= require <= 1:
        raise tipray.TiprayError(f"--require must be from 0 to 1, such as 0.9, got {require}")
    if method != "auto" and (by is not None or metric is not None or class_metrics):
        raise tipray.TiprayError("--by, --metric and --class-metrics need --method auto")
    if by is not None and metric is not None:
        raise tipray.TiprayError("--by slices the accuracy, so it does not combine with --metric")
    estimator, show = Estimator(tipray.Run.open(run), by), not as_json
    target = None if metric is None else Metric.parse(metric, estimator.run)
    accuracy = estimator.estimate("auto" if method == "all" else method)
    gated: Estimate | MetricEstimate = accuracy
    report = accuracy.to_json()
    if show:
        print(accuracy)
    if method == "all":
        report["methods"] = _report_all_methods(estimator, show=show)
    slices = {} if by is None else estimator.estimate_slices()
    if by is not None:
        report["slices"] = _report_slices(by, slices, show=show)
    if class_metrics or target:
        class_estimator = ClassMetricEstimator(estimator)
        if class_metrics:
            report |= _report_class_metrics(class_estimator, show=show)
        if target:
            gated = class_estimator.estimate_metric(target)
            report["metric"] = gated.to_json()
            if show:
                print(escape_control_characters(str(gated)))
    if width is not None:
        report["labels_needed"] = label_count = estimator.estimate_required_labels(width)
        if show:
            print(f"An interval {width:.1%} wide needs about {label_count:,} more sampled labels.")
    reason = None if require is None else _describe_unmet_requirement(require, gated, slices)
    if as_json:
        print_json(report | ({} if require is None else {"required": require, "met": not reason}))
    if reason:
        name = target.name if target else "accuracy"
        print_message(f"tipray: {name} of at least {require:.1%} is not shown: {reason}")
    return EXIT_REQUIREMENT_NOT_MET if reason else 0


def threshold(run: str, /, *, precision: float, as_json: JsonFlag = False) -> None:
    """Find the score at or below which predictions can be accepted without review.

    Parameters
    ----------
    run
        A run directory, from score.
    precision
        The required fraction of correct predictions among the accepted inputs, such as 0.99.
    """
    from tipray.accuracy.threshold import compute_min_label_count

    opened_run = tipray.Run.open(run)
    result = opened_run.find_threshold(precision)
    if as_json:
        print_json(result.to_json())
        return
    print(result)
    if not (result.is_verified or result.sample_size) and opened_run.monitor is None:
        print("With no monitor, that rests on the model's own confidence, which is often too high.")
    rows = [
        (
            f"{point['coverage']:.0%}",
            f"{point['threshold']:.4g}",
            f"{point['expected_risk']:.1%}",
            "" if point["risk"] is None else _format_metric(point, "risk"),
        )
        for point in result.curve.to_pylist()
    ]
    print_table(("coverage", "score up to", "expected errors", "sampled errors"), rows)
    if not result.is_verified and (result.accepted_count or result.sample_size):
        budget = max(SUGGESTED_BUDGET, 3 * compute_min_label_count(precision))
        budget = min(budget, opened_run.facts.ranked)
        options = ("--goal", "threshold", "--precision", precision, "--budget", budget)
        print_next_command("select", run, *options, "--out", "threshold.csv")


def _format_metric(row: dict[str, Any], name: str) -> str:
    value, low, high = (row[name + suffix] for suffix in ("", "_low", "_high"))
    text = "undefined" if value is None else f"{value:.1%}"
    return text if low is None else f"{text} ({100 * low:.1f} to {100 * high:.1f})"


def _report_class_metrics(estimator: ClassMetricEstimator, *, show: bool) -> dict[str, Any]:
    classes, macro = estimator.estimate_table().to_pylist(), estimator.estimate_macro_metrics()
    confusions = estimator.estimate_confusion_matrix().to_pylist()
    if show:
        names = [row.get("class_name", row["class_index"]) for row in classes] + ["none"]
        rows = [
            (name, f"{row['predicted_count']:,}", *(_format_metric(row, kind) for kind in macro))
            for name, row in zip(names, classes, strict=False)
            if row["predicted_count"] or row["support"]
        ]
        print("Guesses by class:" if estimator.is_guess else "By class, with 95% intervals:")
        print_table(("class", "predicted", "precision", "recall", "F1"), rows)
        print(*macro.values(), sep="\n")
        errors = [cell for cell in confusions if cell["label"] != cell["prediction"]]
        rows = [
            (
                names[cell["label"]],
                names[cell["prediction"]],
                f"{cell['row_count']:,.0f}",
                f"{cell['labelled_count']:,}",
            )
            for cell in sorted(errors, key=lambda cell: -cell["row_count"])[:MAX_PRINTED_CONFUSIONS]
        ]
        if rows:
            print("The largest confusions (--json has the whole matrix):")
            print_table(("true class", "predicted as", "estimated inputs", "labelled"), rows)
    macro_json = {kind: result.to_json() for kind, result in macro.items()}
    return {"classes": classes, "macro": macro_json, "confusion_matrix": confusions}


def _report_all_methods(estimator: Estimator, *, show: bool) -> dict[str, Any]:
    rows, report = [], {}
    for name, result in estimator.estimate_all_methods().items():
        if isinstance(result, str):
            rows.append((name, "", format_message(result)))
            report[name] = {"accuracy": None, "low": None, "high": None, "notes": [result]}
        else:
            rows.append((name, f"{result.accuracy:.1%}", result.range_text))
            report[name] = result.to_json()
    if show:
        print_table(("method", "accuracy", "95% interval"), rows)
    return report


def _report_slices(column: str, slices: dict[Any, Estimate], *, show: bool) -> list[dict[str, Any]]:
    name = "precision" if column in PREDICTED_CLASS_COLUMNS else "accuracy"
    if show:
        rows = [
            (value, f"{item.ranked:,}", f"{item.drawn:,}", f"{item.accuracy:.1%}", item.range_text)
            for value, item in slices.items()
        ]
        print_table((column, "inputs", "sampled", name, "95% interval"), rows)
    return [
        {"value": value if isinstance(value, int | None) else str(value), name: item.accuracy}
        | item.to_json()
        for value, item in slices.items()
    ]


def _describe_unmet_requirement(
    required: float, overall: Estimate | MetricEstimate, slices: dict[Any, Estimate]
) -> str | None:
    if overall.low is None:
        return "a guess has no interval"
    if overall.low < required:
        return f"the interval starts at {overall.low:.2%}"
    if not overall.meets(required):
        return (
            "with failed inputs counted as errors, and without those that the model was trained "
            f"on, the interval starts at {overall.gate_low or 0:.2%}"
        )
    values = [value for value, result in slices.items() if not result.meets(required)]
    return f"{len(values):,} of the slices fall short, such as {values[0]!r}" if values else None


def compare(
    *runs: str,
    budget: int | None = None,
    out: str | None = None,
    seed: int = 0,
    report: str | None = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Show how accuracy, class distribution and confidence changed from run to run.

    Parameters
    ----------
    runs
        Two or more run directories, earliest first: one a week, or two models on one pool.
    budget
        For two models on one pool, draw this many of their disagreements to label.
    out
        A CSV file for that draw.
    seed
        The seed of that draw.
    report
        Also write an HTML page, with the accuracies plotted, to this file.
    """
    if (budget is None) != (out is None):
        raise tipray.TiprayError("--budget and --out go together")
    comparison = tipray.compare(*runs)
    if report is not None:
        print_message(f"Wrote {comparison.report(report).path}")
    if budget is None or out is None:
        if as_json:
            print_json(comparison.to_json())
        else:
            print(*map(escape_control_characters, comparison.format_lines()), sep="\n")
        return
    count = len(comparison.select(budget, seed=seed, out=out, overwrite=overwrite))
    if as_json:
        print_json({"out": out, "goal": "difference", "selected": count})
    else:
        print_labelling_instructions(count, runs[0], out)

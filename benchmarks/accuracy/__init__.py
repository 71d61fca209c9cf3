"""Coverage and width of confidence intervals, and validity of thresholds, on saved outputs."""

from cyclopts import App

app = App(name="accuracy")
for name, function, description in (
    ("methods", "intervals:measure_method_coverage", "Accuracy, by ranking method."),
    ("by-prediction", "intervals:measure_group_coverage", "Accuracy of each predicted class."),
    ("difference", "intervals:measure_difference_coverage", "Two models on one pool."),
    ("looks", "intervals:measure_repeated_looks", "A gate that is tried after every draw."),
    ("class-metrics", "class_metrics:measure_class_metrics", "Recall and F1 on balanced pools."),
    ("rare-class", "class_metrics:measure_rare_class", "Recall and F1 of a class of 2%."),
    ("threshold", "threshold:measure_threshold", "Verified thresholds."),
    ("speed", "speed:measure_speed", "Time the commands on a synthetic pool."),
):
    app.command(f"benchmarks.accuracy.{function}", name, help=description)

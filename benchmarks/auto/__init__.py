"""Ranking quality, accuracy estimates and speed of the default method, `auto`."""

from cyclopts import App

app = App(name="auto")
app.command("benchmarks.auto.quality:measure_quality", "quality", help="Compare with Gini.")
app.command("benchmarks.auto.evidence:measure_evidence", "evidence", help="Add more evidence.")
app.command("benchmarks.auto.imagenet:measure_evidence", "imagenet", help="Add a second model.")
app.command("benchmarks.auto.unknown:measure_detection", "unknown", help="Hold out classes.")
app.command("benchmarks.auto.speed:measure_speed", "speed", help="Time synthetic pools.")
app.command("benchmarks.auto.small_models:train_models", "models", help="Train more models.")

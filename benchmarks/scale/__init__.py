"""Time and memory of whole commands on saved outputs."""

from cyclopts import App

app = App(name="scale")
app.command("benchmarks.scale.outputs:time_scoring", "outputs", help="Fit and score large pools.")
app.command("benchmarks.scale.identity:time_hashing", "identity", help="Time content hashing.")
app.command("benchmarks.scale.labelling:time_labelling", "labelling", help="Select and label.")
app.command("benchmarks.scale.report:time_report", "report", help="Report on a large run.")
app.command("benchmarks.scale.sweep:time_sweep", "sweep", help="Compare with a plain Tune sweep.")
app.command("benchmarks.scale.wide:time_every_step", "wide", help="Time every command and method.")

"""The published methods, against their papers and against other implementations."""

from cyclopts import App

app = App(name="methods")
app.command("benchmarks.methods.deepfpc:measure_atpf", "deepfpc", help="Compare with Gini.")
app.command("benchmarks.methods.dnn_tip:compare_methods", "dnn-tip", help="Compare with dnn-tip.")
app.command("benchmarks.methods.ensemble:time_training", "ensemble", help="Time mlp-ensemble.")

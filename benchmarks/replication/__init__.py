"""The experiments of both papers, which fill the tables of docs/replication.md."""

from cyclopts import App

app = App(name="replication")
app.command("benchmarks.replication.run:replicate", "run", help="Run the experiments.")

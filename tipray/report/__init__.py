"""One self-contained HTML page about a run, in which a person can also label."""

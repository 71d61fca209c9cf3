"""The stored state of a run: its ranking, outputs, monitor and records."""

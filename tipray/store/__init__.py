"""The formats of the monitor, outputs and run directories."""

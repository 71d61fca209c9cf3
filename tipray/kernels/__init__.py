"""Compiled loops for CPUs and GPUs. The main one is a fused pass over each row of logits."""

from tipray.kernels.scan import BoxTables, ScanResult, scan_logits

__all__ = ["BoxTables", "ScanResult", "scan_logits"]

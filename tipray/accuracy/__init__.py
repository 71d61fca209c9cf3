"""Accuracy estimation, evaluation against true labels, and comparison of runs."""

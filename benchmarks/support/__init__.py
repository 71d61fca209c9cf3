"""Directories, timing and synthetic data for every topic."""

"""Ranking methods, which order a pool by how likely each prediction is to be an error."""

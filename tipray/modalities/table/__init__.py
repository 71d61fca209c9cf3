"""Rows of a table, for models over its columns."""

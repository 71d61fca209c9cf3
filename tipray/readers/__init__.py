"""Readers for images, saved outputs, tables and labels."""

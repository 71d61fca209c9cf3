"""Decoding, preprocessing and previews, with one subpackage per input type."""

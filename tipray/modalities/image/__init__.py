"""Decoding, preprocessing, device transfer and thumbnails of images."""

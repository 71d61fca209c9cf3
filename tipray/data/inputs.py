"""The size limit on an input file, and the error for an unusable input."""

MAX_FILE_BYTES = 1 << 30


class InvalidInputError(Exception):
    """An input that will never be usable. The message is its reason in ``failed.parquet``."""

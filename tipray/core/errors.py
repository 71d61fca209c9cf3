"""The exception type for errors that the user can fix."""


class TiprayError(ValueError):
    """Invalid input or configuration. The one-line message names the cause."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, truncated for quoting in a `TiprayError`."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__

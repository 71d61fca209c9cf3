"""The default method, which scores each input by its error probability. See docs/auto.md."""

from tipray.ranking.auto.adaptation import fit

__all__ = ["fit"]

"""Errors, options, progress, concurrency, fingerprints and cache directories."""

from tipray.core.caches import redirect_unwritable_caches

# Libraries read these variables when they are imported, and this package is imported first.
redirect_unwritable_caches()

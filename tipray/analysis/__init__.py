"""Where a model fails on a pool, and how the pool differs from the monitor's labelled data."""

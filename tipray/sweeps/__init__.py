"""Hyperparameter search for a monitor: the search space, the objectives and the results."""

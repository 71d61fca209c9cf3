"""Sampling designs and confidence intervals."""

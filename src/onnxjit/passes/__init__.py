"""Rewrites of the tensor graph that leave its results the same, up to rounding."""

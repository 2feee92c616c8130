"""Checking kernels against float64: the cases, the rule, users' functions and recorded calls."""

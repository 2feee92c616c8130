"""Launching kernels: calls, plans, targets and tiles. None of it imports Triton."""

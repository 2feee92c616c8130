"""Launching kernels: calls, plans, targets and tiles. It all loads where Triton is not installed."""

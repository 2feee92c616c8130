"""Whole models and blocks, for `bench --models`. They have random weights, and are shrunk on a CPU."""

from kinetrope.bench.model_cases import causal_wan, diffusers, llada2, navit, waypoint

MODEL_CASES = tuple(case for model in (waypoint, navit, causal_wan, llada2, diffusers) for case in model.cases())

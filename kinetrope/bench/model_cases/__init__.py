"""Whole models and blocks, for `bench --models`. They have random weights, and are shrunk on a CPU."""

from kinetrope.bench.model_cases import diffusers, navit, waypoint

MODEL_CASES = tuple(case for model in (waypoint, navit, diffusers) for case in model.cases())

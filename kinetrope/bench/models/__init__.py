"""Whole models and blocks, for `bench --models`. But for SmolVLM, they have random weights and are shrunk on a CPU."""

from kinetrope.bench.models import causal_wan, llada2, navit, patched, waypoint

_MODELS = waypoint, navit, causal_wan, llada2, patched
MODEL_CASES = tuple(case for model in _MODELS for case in model.cases())

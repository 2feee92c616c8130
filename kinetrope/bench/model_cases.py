"""Whole models and blocks, for `bench --models`. They have random weights, and are shrunk on a CPU."""

from kinetrope.bench.cases import Case

MODEL_CASES: tuple[Case, ...] = ()

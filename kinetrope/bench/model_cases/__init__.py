"""Whole models and blocks, for `bench --models`. But for SmolVLM, they have random weights and are shrunk on a CPU."""

from kinetrope.bench.cases import make_case
from kinetrope.bench.model_cases import causal_wan, diffusers, llada2, navit, waypoint
from kinetrope.bench.workloads.caption import Caption

MODEL_CASES = (
    *(case for model in (waypoint, navit, causal_wan, llada2, diffusers) for case in model.cases()),
    make_case("caption", "smolvlm", Caption(), {}, {"new_tokens": 2}),
)

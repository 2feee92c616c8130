"""A mixture of experts, and the grouped product inside it."""

from kinetrope.ops.experts.op import expert_mlp, grouped_linear, route_experts, weighted_sum

__all__ = ["expert_mlp", "grouped_linear", "route_experts", "weighted_sum"]

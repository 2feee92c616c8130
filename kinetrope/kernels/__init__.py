"""The kernels, in a folder for each family of ops. Private: use them through `kinetrope.ops`.

A family's `call.py` spells out its ops' arguments, and needs no Triton. Its other modules load on first use, and hold
device code and `plan_*` functions. A planner looks only at its tensors' shapes, strides and dtypes, and returns a
function that allocates and launches, so the arithmetic on sizes is done once per shape.
"""

"""From an op's call to a launch: routes, plans, targets and tiles. It all loads where Triton is not installed."""

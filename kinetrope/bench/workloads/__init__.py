"""One module for each family of ops, with its plain formulas, workloads, traits, peers and `cases()`.

A formula is the op written out in plain PyTorch, in its inputs' dtype. It shares no code with the op, which it judges.
"""

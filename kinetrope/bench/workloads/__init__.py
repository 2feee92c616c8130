"""For each family of ops, the sizes that describe a call, and how to build one from them."""

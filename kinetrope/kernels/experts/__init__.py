"""A mixture of experts, and the grouped product inside it."""

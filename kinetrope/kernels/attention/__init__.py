"""Attention over dense batches, packed spans and rings."""

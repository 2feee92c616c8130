"""Rows in 8 bits, and their products."""

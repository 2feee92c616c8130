"""Adaptive layer norm and the gated residual."""

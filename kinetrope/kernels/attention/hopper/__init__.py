"""Attention for sm_90, in Gluon."""

"""Thin model wrappers and patches, built from the ops alone."""

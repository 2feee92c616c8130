"""Tools for a checkout. They are not installed."""

"""Each row's most likely token."""

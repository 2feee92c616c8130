"""The ring's storage, and appending to it. Attention reads it in place."""

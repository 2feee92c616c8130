"""The commands that check, time and tune the ops."""

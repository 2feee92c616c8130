"""Timing the cases beside their peers, and tuning."""

"""Ranks, their process groups and the watchdog."""

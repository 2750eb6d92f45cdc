"""Splits, the per-step plan, and the backends that turn a plan into a batch."""

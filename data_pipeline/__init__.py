"""Splits, the per-step plan, and the backends that turn a plan into a batch."""

from fastecb.data_pipeline.images.survey import check_images

__all__ = ["check_images"]

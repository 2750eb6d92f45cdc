"""Scoring, metrics, calibration, model selection and the verdict."""

"""Scoring, model selection and the verdict."""

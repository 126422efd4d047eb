"""Datasets: annotation formats, loading, validation, splits, conversion and the training pipeline."""

"""Evaluation of a model or a prediction file on a dataset. No module imports torch at import time."""

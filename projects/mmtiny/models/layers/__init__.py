"""Layers shared by several detectors."""

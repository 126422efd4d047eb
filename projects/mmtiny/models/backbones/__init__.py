"""Backbones shared by several detectors."""

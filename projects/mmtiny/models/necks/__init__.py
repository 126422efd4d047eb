"""Necks shared by several detectors."""

"""Helpers for tests that write DICOM tags."""

import pydicom


def build_sequence(**values):
    """A DICOM sequence with one item."""
    tags = pydicom.Dataset()
    tags.update(values)
    return [tags]

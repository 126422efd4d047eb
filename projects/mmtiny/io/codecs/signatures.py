"""Identification of image files by their first bytes, without importing a decoder."""

import re
from pathlib import Path

PREFIX_BYTES = 1024
DICOM_PREAMBLE_BYTES = 128
# Without a preamble, a file starts with a low tag of group 0002 or 0008, in either byte order.
_FIRST_DICOM_TAG = re.compile(rb"[\x02\x08]\x00[\x00-\x18]\x00|\x00\x08\x00[\x00-\x18]")
_DICOM_UID_ROOT = b"1.2.840.10008."
# MediaStorageSOPClassUID of the common image classes: CR and DX, CT, US, MR, SC, XA and RF.
_IMAGE_SOP_CLASS = re.compile(
    rb"\x02\x00\x02\x00UI..1\.2\.840\.10008\.5\.1\.4\.1\.1\.(?:(?:1|2|3|6|7|12)(?:\.\d)*|4|4\.1)[\x00\x02]",
    re.DOTALL,
)
_PILLOW_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|BM....\x00{4}|RIFF....WEBP", re.DOTALL)


def read_prefix(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(PREFIX_BYTES)


def has_dicom_signature(prefix: bytes) -> bool:
    if prefix.startswith(b"DICM", DICOM_PREAMBLE_BYTES):
        return True
    return _FIRST_DICOM_TAG.match(prefix) is not None and _DICOM_UID_ROOT in prefix


def has_image_sop_class(prefix: bytes) -> bool:
    """Whether the DICOM file meta group names a common image class. If False, the dataset must be parsed."""
    return _IMAGE_SOP_CLASS.search(prefix) is not None


def has_pillow_signature(prefix: bytes) -> bool:
    return _PILLOW_SIGNATURE.match(prefix) is not None

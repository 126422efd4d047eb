"""VEDAI at 512 px, in infrared."""

_base_ = ["vedai512.py"]
dataset = dict(modality="ir")

"""VEDAI at 512 px, with RGB and infrared as one four-channel input."""

_base_ = ["vedai512.py"]
dataset = dict(modality="fused")
